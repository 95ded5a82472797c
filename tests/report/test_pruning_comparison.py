"""The table of scores and costs before and after slimming."""

import math

from treadle._report.pruning_comparison import comparison_rows


def test_an_undefined_score_has_no_change():
    rows = comparison_rows({"precision": 1.0, "recall": 1.0}, {"precision": math.nan, "recall": 0.0})
    assert rows == [["precision", "1.0000", "-", ""], ["recall", "1.0000", "0.0000", "-1.0000"]]
