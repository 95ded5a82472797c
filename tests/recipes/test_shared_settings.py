"""A setting that several recipes have means the same in each."""

import pytest
from pydantic import ValidationError

from treadle._recipes import settings_of


@pytest.mark.parametrize("recipe", ["classify", "detect", "segment", "keypoints", "handpose"])
def test_a_group_is_refused_with_basic_tables(recipe):
    assert settings_of(recipe)(tables="basic").group == "auto"
    with pytest.raises(ValidationError, match="does not go with group"):
        settings_of(recipe)(tables="basic", group="site")
