"""Holding out a fold, and the splits that the data lacks."""

from collections import Counter
from collections.abc import Mapping, Sequence

from treadle._recipes.core.splitting import holdout
from treadle._recipes.core.splitting.copies import lowest_linked_indices
from treadle._recipes.core.splitting.draft import Draft
from treadle._recipes.core.splitting.folds import assign_folds
from treadle._recipes.core.wording import brief_list
from treadle.errors import DataError


def tie_possible_bursts(draft: Draft, possible_bursts: Sequence[Sequence[int]]) -> None:
    """Keep together the shots that may be of one burst, unless their groups tell. Refuse if they are too many.

    Shots that make up most of one class, and of no other, are how that class looks. Knowing one again gains nothing.
    """
    pool = {index for index in draft.members("train") if not (draft.has_groups and draft.items[index].group)}
    class_sizes = Counter(draft.items[index].stratum for index in draft.members("train"))
    links = list(enumerate(draft.copies))
    for shots in possible_bursts:
        members = [index for index in shots if index in pool]
        classes = {draft.items[index].stratum for index in members}
        if len(members) <= sum(class_sizes[label] for label in classes) / 2:
            links += [(members[0], index) for index in members]
        elif len(classes) > 1:
            raise DataError(
                f"{len(members):,} {draft.terms.samples} of {len(classes)} classes look the same, such as "
                f"{draft.first_names(members)}. If they were shot in bursts, these "
                "cannot be told apart, and a split would part them. Name each burst in a table's column called group. "
                "If each shows a subject of its own, give copies=exact."
            )
    draft.ties = draft.bursts = lowest_linked_indices(len(draft.items), links)


def hold_out_fold(draft: Draft, num_folds: int, fold: int) -> None:
    """Make one fold the test split. What has shaped the weights in `init_from` is in no fold."""
    draft.items = [item._replace(earlier_split=None) if item.earlier_split == "test" else item for item in draft.items]
    pool = draft.members("train")
    clusters = {
        name: indices
        for name, indices in draft.clusters(pool, by_group=draft.has_groups).items()
        if not any(draft.items[index].earlier_split for index in indices)
    }
    num_seen = len(pool) - sum(map(len, clusters.values()))
    if len(clusters) < num_folds * draft.terms.fewest_groups:
        raise _too_few_for_folds_error(draft, num_folds, len(clusters), num_seen)
    if num_seen:
        draft.findings.append(
            f"{num_seen:,} {draft.terms.samples} are in no fold, and are not scored: they, their copies or their "
            f"{draft.terms.groups} have shaped the weights in init_from."
        )
    classes = {name: [draft.items[index].stratum for index in indices] for name, indices in clusters.items()}
    folds = assign_folds(classes, num_folds, draft.seed, fewest=draft.terms.fewest_groups)
    held = [index for name, indices in clusters.items() if folds[name] == fold for index in indices]
    draft.move_from_train(held, "test")

    trained_classes = {draft.items[index].stratum for index in draft.members("train")}
    if unseen := [draft.items[index].name for index in held if draft.items[index].stratum not in trained_classes]:
        draft.findings.append(
            f"{len(unseen):,} held-out {draft.terms.samples} are of a class that no other fold has, so it was not "
            f"trained on: {brief_list(unseen, 3)}."
        )


def _too_few_for_folds_error(draft: Draft, num_folds: int, num_clusters: int, num_seen: int) -> DataError:
    units = draft.terms.samples if draft.ties == draft.bursts else f"videos (or single {draft.terms.samples})"
    if draft.has_groups:
        units = draft.terms.groups
    text = (
        f"folds={num_folds} needs {num_folds * draft.terms.fewest_groups:,} {units} or more, with copies counted "
        f"once, and there are {num_clusters:,}"
    )
    text += " that the run in init_from has not seen." if num_seen else "."
    if (most_folds := num_clusters // draft.terms.fewest_groups) > 1:
        text += f" Give folds={most_folds} or fewer."
    if draft.has_groups:
        text += f" {draft.terms.group_remedy}"
    return DataError(text.strip())


def keep_earlier_splits(draft: Draft, shares: Mapping[str, float]) -> dict[str, float]:
    """Hold out what the earlier run held out. Return the shares that are still to be held out."""
    pool = draft.members("train")
    if not ("val" in shares or draft.is_branch) or not any(item.earlier_split for item in draft.items):
        return dict(shares)
    given_splits = set(draft.splits)
    clusters = [*draft.clusters(pool, by_group=False).values()]
    if draft.has_groups:
        clusters += draft.clusters(pool, by_group=True).values()
    for indices in clusters:
        earlier = {draft.items[index].earlier_split for index in indices} - {None}
        if earlier and "train" not in earlier:
            draft.move_from_train(indices, "test" if "test" in earlier else "val")
    for index in pool:  # also where the earlier run parted a group
        draft.move_from_train([index], draft.items[index].earlier_split or "train")

    held = [index for index in pool if draft.splits[index] != "train"]
    if held:
        new_count = sum(draft.items[index].earlier_split is None for index in held)
        earlier_run = "the parent run" if draft.is_branch else "the run in init_from"
        text = f"{len(held) - new_count:,} {draft.terms.samples} that {earlier_run} held out stay held out."
        if new_count:
            text += f" So do {new_count:,} new ones, which are their copies or share their groups."
        draft.findings.append(text)
    for index in held:
        if draft.is_branch and draft.splits[index] in given_splits:  # the data's own split stays as it is
            draft.splits[index] = None
    counts = Counter(draft.splits[index] for index in held)
    return {split: share for split, share in shares.items() if counts[split] < share * len(pool) / 4}


def hold_out(draft: Draft, shares: Mapping[str, float]) -> None:
    """Hold out whole groups, or if they are too few, single samples with their copies."""
    if not shares:
        return
    pool = draft.members("train")
    has_enough_groups = draft.has_groups and len(draft.groups("train")) > len(shares)
    if has_enough_groups and _try_to_hold_out(draft, pool, shares, by_group=True):
        return
    if draft.terms.fewest_groups > 1 or not _try_to_hold_out(draft, pool, shares, by_group=False):
        raise _too_few_error(draft, pool, shares)
    if groups := draft.groups("train"):
        draft.findings.append(
            f"The training data has too few {draft.terms.groups} ({brief_list(sorted(groups))}) to hold out whole "
            f"ones, so single {draft.terms.samples} are held out. The score may not hold for new "
            f"{draft.terms.groups}."
        )


def _try_to_hold_out(draft: Draft, pool: Sequence[int], shares: Mapping[str, float], *, by_group: bool) -> bool:
    """Move clusters of the pool to each split in `shares`. If one would stay empty, move none and return false."""
    clusters = draft.clusters(pool, by_group=by_group)
    unseen = {
        name: indices
        for name, indices in clusters.items()
        if not any(draft.items[index].earlier_split for index in indices)
    }
    # What the earlier run has seen stays in train. With `init_from` it does not if the rest is too little.
    kept_for_training = 1 if len(unseen) == len(clusters) else 0
    if draft.is_branch or len(unseen) >= len(shares) + kept_for_training or all(map(draft.members, shares)):
        clusters = unseen
    else:
        kept_for_training = 1

    held: dict[int, str] = {}
    for position, (split, share) in enumerate(shares.items()):
        kept_for_later_splits = len(shares) - position - 1
        max_clusters = len(clusters) - kept_for_training - kept_for_later_splits
        chosen = _choose(draft, clusters, split, share, len(pool), max_clusters)
        if not chosen and not draft.members(split):
            return False
        for name in chosen:
            held |= dict.fromkeys(clusters.pop(name), split)
    for index, split in held.items():
        draft.splits[index] = split
    return True


def _choose(
    draft: Draft, clusters: Mapping[str, list[int]], split: str, share: float, pool_size: int, max_clusters: int
) -> list[str]:
    """Return the names of the clusters to hold out for one split."""
    if draft.items[0].stratum is not None:
        classes = {name: [draft.items[index].stratum for index in indices] for name, indices in clusters.items()}
        return holdout.by_class(classes, share, draft.seed)
    sizes = {name: len(indices) for name, indices in clusters.items()}
    min_clusters = 0 if draft.members(split) else draft.terms.fewest_groups
    return holdout.by_size(sizes, share * pool_size, draft.seed, fewest=min_clusters, most=max_clusters)


def _too_few_error(draft: Draft, pool: Sequence[int], shares: Mapping[str, float]) -> DataError:
    if draft.is_branch and any(draft.items[index].earlier_split for index in pool):
        return DataError(
            f"There are too few {draft.terms.samples}, or {draft.terms.groups}, that the parent run was not "
            f"trained on, to hold out {' and '.join(shares)}. Add those that it held out to the data."
        )
    text = f"There are too few {draft.terms.samples}, or {draft.terms.groups}, to hold out {' and '.join(shares)}"
    text += ": a class needs two." if draft.items[0].stratum is not None else "."
    distinct = len({draft.copies[index] for index in pool})
    if distinct < len({draft.items[index].source or index for index in pool}):
        text += (
            f" Only {distinct:,} of the {len(pool):,} are not copies or near copies of another. If they only look "
            "alike, give copies=exact. To part copies all the same, give copies=ignore."
        )
    return DataError(text)
