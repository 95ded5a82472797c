"""How `--least-sure` words a classifier's doubt."""

import pytest
import torch

from treadle.recipes import ClassTask, DecisionRule
from treadle.recipes.explaining import doubt_in_words


@pytest.mark.parametrize(
    ("rule", "probabilities", "words"),
    [
        ({}, [0.45, 0.5, 0.05], "b (50%) or a (45%)"),
        ({}, [1, 0, 0], "a (100%) or b (0%)"),
        ({"weights": [1, 1, 8]}, [0.6, 0.33, 0.07], "a (60%) or c (7%)"),
        ({"threshold": 0.05}, [0.7, 0.26, 0.04], "a (70%) or c (4%)"),
        ({"threshold": 0.05}, [0.5, 0.49, 0.01], "a (50%) or b (49%)"),
        ({"threshold": 0.05}, [0.24, 0.7, 0.06], "c (6%) or b (70%)"),
        ({"label_thresholds": [0.5, 0.5, 0.1]}, [0.99, 0.3, 0.09], "maybe c (9%); a (99%)"),
        ({"label_thresholds": [0.5, 0.5, 0.1]}, [0.99, 0.52, 0], "maybe b (52%); a (99%)"),
    ],
)
def test_the_doubt_is_about_the_class_beyond_the_nearest_boundary(rule, probabilities, words):
    task = ClassTask("abc", positive=2, multilabel="label_thresholds" in rule)
    assert doubt_in_words(DecisionRule(task, "", **rule), torch.tensor(probabilities, dtype=torch.float32)) == words
