"""What `evaluate` leaves out of a score, and the findings about it. This is the same for every recipe."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle._recipes.core.splitting.items import SplitTerms
from treadle._recipes.core.wording import brief_list
from treadle.errors import DataError


class AllTrainedOnError(DataError):
    """Nothing is left to score."""


class ScoringCandidate(NamedTuple):
    """What a run knows of a sample that it is asked to score.

    Args:
        name: What findings call it.
        copy_of: The first of train, val and test in which the run had this sample, or a copy of it.
        trained_group: Its group, if the run was trained on that.
        is_held_out: Whether the run itself held it out, so that the run's stored findings speak of it.
    """

    name: str
    copy_of: str | None
    trained_group: str | None = None
    is_held_out: bool = False


def untrained_indices(
    candidates: Sequence[ScoringCandidate],
    terms: SplitTerms,
    data: str,
    add_finding: Callable[[str], None],
    *,
    all_folds: bool = False,
) -> list[int]:
    """Return the indices of the candidates that were not trained on, and add findings on all that flatters a score.

    Args:
        candidates: The samples that are to be scored. If all were trained on, a `DataError` is raised.
        terms: What messages call them.
        data: The data's path, to name in an error.
        add_finding: The recipe's method of that name.
        all_folds: Whether the run stands for all folds of a cross-validation. What it held out, the others trained on.
    """
    if all_folds:
        candidates = [candidate._replace(copy_of=candidate.copy_of and "train") for candidate in candidates]
    kept = [index for index, candidate in enumerate(candidates) if candidate.copy_of != "train"]
    if not kept:
        raise AllTrainedOnError(
            f"Every {terms.samples.removesuffix('s')} to score in {data} was trained on, or is a copy of one that was. "
            "To score them all the same, give copies=ignore."
        )
    if trained := [candidate.name for candidate in candidates if candidate.copy_of == "train"]:
        add_finding(
            f"{len(trained):,} of the {terms.samples} to score were trained on, or are copies or near copies of such, "
            f"and are left out: {brief_list(trained)}."
        )
    new = [candidates[index] for index in kept if not candidates[index].is_held_out]
    if validated := [candidate.name for candidate in new if candidate.copy_of == "val"]:
        add_finding(
            f"{len(validated):,} of the {terms.samples} chose the weights, so the score is optimistic: "
            f"{brief_list(validated)}."
        )
    if groups := sorted({candidate.trained_group for candidate in new if candidate.trained_group}):
        add_finding(
            f"The run was trained on {len(groups):,} of these {terms.groups}: {brief_list(groups)}. "
            f"The score may not hold for new {terms.groups}."
        )
    return kept
