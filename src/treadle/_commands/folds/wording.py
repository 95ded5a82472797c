"""What is said beside a cross-validation's scores of how a classifier decides."""

from treadle._recipes.core.decisions.mixin import Classifying
from treadle._recipes.core.splits import uses_all_folds

OUT_OF_FOLD = "out-of-fold"
"""The name of the split that all held-out parts make up."""


def describe_fold_decisions(recipe: Classifying, split: str) -> list[str]:
    """Return the sentences for out-of-fold scores or for the ensemble's, and none for those of one model."""
    rule = recipe.decision_rule()
    kind = "calibrated probabilities" if recipe.settings.calibrate else "probabilities"
    if split == OUT_OF_FOLD:
        sentences = [f"Each fold has its own {kind} and decision rule, which owe nothing to its held-out part."]
        if rule.task.positive is not None:
            sentences.append(f"The positive class is {rule.task.classes[rule.task.positive]}.")
        return sentences
    if uses_all_folds(recipe.settings):
        return [f"It takes the mean of the folds' {kind}. Its val split is all held-out parts.", rule.description]
    return []
