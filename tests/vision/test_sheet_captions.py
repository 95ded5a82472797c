"""The text under a contact sheet's pictures."""

import numpy as np

from treadle.vision.drawing import contact_sheet


def test_letters_beyond_ascii_have_shapes_of_their_own():
    sheets = {contact_sheet([np.zeros((8, 8), np.uint8)], [letter]).tobytes() for letter in "uüéßøłжλ"}
    assert len(sheets) == 8
