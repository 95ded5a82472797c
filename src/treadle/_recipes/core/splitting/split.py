"""Checking the split that the data has, and holding out the splits that it lacks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splits import SPLIT_NAMES, shares_to_hold_out
from treadle._recipes.core.splitting import holdout
from treadle._recipes.core.splitting.copies import lowest_linked_indices
from treadle._recipes.core.splitting.folds import assign_folds
from treadle._recipes.core.wording import brief_list
from treadle.errors import DataError

_FEW_GROUPS = 5


class SplitItem(NamedTuple):
    """What the split needs to know of a sample.

    Args:
        name: It stays the same when the data moves.
        split: As the data gives it.
        group: Such as its patient or its video.
        stratum: Its class, if each split is to have its share of every class.
        source: The name of a file that it shares with other samples, such as the image of several figures.
        earlier_split: Its split in the run whose weights this one starts from.
    """

    name: str
    split: str | None = None
    group: str | None = None
    stratum: Hashable | None = None
    source: str | None = None
    earlier_split: str | None = None


class SplitTerms(NamedTuple):
    """What a recipe calls its samples and groups in messages, and how many groups it needs.

    Args:
        samples: A plural, such as `images`.
        groups: A plural, such as `patients`.
        fewest_groups: What a held-out split needs.
        group_remedy: A sentence on how to say that the groups are none.
    """

    samples: str = "samples"
    groups: str = "groups"
    fewest_groups: int = 1
    group_remedy: str = ""


@dataclass
class Split:
    """The result of `split_items`."""

    splits: list[str | None]
    """For each item. `None` marks one that is left out."""
    findings: list[str] = field(default_factory=list)


def split_items(
    items: Sequence[SplitItem],
    copies: Sequence[int],
    settings: Settings,
    terms: SplitTerms,
    look_alikes: Sequence[Sequence[int]] = (),
) -> Split:
    """Put each item in a split, keeping groups and copies together.

    The result has `splits`, where `None` marks an item that is left out, and the `findings` to pass to `add_finding`.
    With the setting `folds`, `test` is the fold that is held out. The data's own val split joins train, and its own
    test split is left out.

    Args:
        items: One for each sample.
        copies: The result of `copy_sets`.
        settings: The recipe's settings, with the shares to hold out.
        terms: What messages call the samples and groups.
        look_alikes: Large sets of similar items, by their indices, which are not taken for copies.
    """
    return _Splitter(items, copies, settings, terms).split(look_alikes)


def with_parents_groups(items: Sequence[SplitItem], trained: Collection[str], settings: Settings) -> list[SplitItem]:
    """In a branch, count a new sample as trained on if its group is among the parent's `trained` groups."""
    if not settings.from_checkpoint or settings.shared_groups:
        return list(items)
    return [
        item._replace(earlier_split="train") if item.earlier_split is None and item.group in trained else item
        for item in items
    ]


def clusters_of(
    items: Sequence[SplitItem], copies: Sequence[int], splits: Sequence[str | None], *, is_fold: bool = False
) -> dict[str, str]:
    """Return, for intervals, the cluster of each held-out item that is not independent of all others in its split.

    A split that is one cluster says nothing of how groups differ, so there only copies and shared files count.

    Args:
        items: As given to `split_items`.
        copies: The result of `copy_sets`.
        splits: Each item's split.
        is_fold: Whether the test split is a fold. It is pooled with the others, so it may well be one group.
    """
    pools_groups = is_fold and len({item.group for item in items} - {None}) > 1
    clusters: dict[str, str] = {}
    for split in ("val", "test"):
        members = [index for index, name in enumerate(splits) if name == split]
        split_clusters = _clusters(items, copies, members, by_group=True)
        if len(split_clusters) == 1 and not (pools_groups and split == "test"):
            split_clusters = _clusters(items, copies, members, by_group=False)
        for name, indices in split_clusters.items():
            if len({items[index].source or index for index in indices}) > 1:
                clusters |= {items[index].name: name for index in indices}
    return clusters


class _Splitter:
    """Every item starts in the split that the data gives it, or in train. Each step may move some, or add a finding."""

    def __init__(
        self, items: Sequence[SplitItem], copies: Sequence[int], settings: Settings, terms: SplitTerms
    ) -> None:
        self._items = items
        self._copies = copies
        self._settings = settings
        self._terms = terms
        self._splits: list[str | None] = [item.split or "train" for item in items]
        if settings.folds:
            self._splits = ["test" if item.split == "test" else "train" for item in items]
        self._seed = settings.seed if settings.split_seed is None else settings.split_seed
        self._findings: list[str] = []
        self._is_branch = bool(settings.from_checkpoint)
        """A branch goes on with its parent's run, so it never scores what that was trained on."""
        self._has_groups = len({item.group for item in items} - {None}) > 1
        self._near_copy_remedy = " If they only look alike, give copies=exact." if settings.copies == "near" else ""

    def split(self, look_alikes: Sequence[Sequence[int]]) -> Split:
        self._check_shared_groups()
        if self._is_branch:
            self._leave_out_parents_training()
        self._leave_out_copies()
        shares = shares_to_hold_out(set(self._splits), self._settings)
        if self._settings.folds:
            shares.pop("test", None)
            self._leave_out_test()
            if not self._is_branch:  # which keeps its parent's fold
                self._hold_out_fold(self._settings.folds, self._settings.fold or 1)
        if self._members("train"):
            shares = self._keep_earlier_splits(shares)
            self._hold_out(shares)
            self._note_earlier_training()
        self._note_conflicting_labels()
        self._note_parted_look_alikes(look_alikes)
        self._note_few_groups()
        return Split(self._splits, self._findings)

    def _members(self, split: str) -> list[int]:
        return [index for index, name in enumerate(self._splits) if name == split]

    def _groups(self, split: str) -> set[str]:
        return {group for index in self._members(split) if (group := self._items[index].group)}

    def _check_shared_groups(self) -> None:
        """Refuse a training group that the data also has in val or test."""
        if not self._has_groups:
            return
        for one, other in (("train", "test"), ("train", "val"), ("val", "test")):
            if not (shared := self._groups(one) & self._groups(other)):
                continue
            text = f"{len(shared):,} of the {self._terms.groups} in {other} are also in {one}: {_few(sorted(shared))}."
            if one == "train" and not self._settings.shared_groups:
                raise DataError(
                    f"{text} The score would not hold for new {self._terms.groups}. Put each in one split, or give "
                    f"shared_groups=true if that is the score you want. {self._terms.group_remedy}".strip()
                )
            self._findings.append(f"{text} The {other} score may not hold for new {self._terms.groups}.")

    def _leave_out_parents_training(self) -> None:
        """Leave out what the data calls val or test, if the parent was trained on it or on its group."""
        for split in ("val", "test"):
            if trained := [index for index in self._members(split) if self._items[index].earlier_split == "train"]:
                self._findings.append(
                    f"{len(trained):,} {split} {self._terms.samples} are left out, since the parent run was trained on "
                    f"them or on their {self._terms.groups}: {_few((self._items[index].name for index in trained), 3)}."
                )
                for index in trained:
                    self._splits[index] = None

    def _leave_out_copies(self) -> None:
        """Keep a sample that is in several splits only in the last of train, val and test."""
        kept_of_set: dict[int, int] = {}
        for split in SPLIT_NAMES:
            kept_of_set |= {self._copies[index]: index for index in reversed(self._members(split))}
        for split in ("train", "val"):
            members = self._members(split)
            twins = {index: kept_of_set[self._copies[index]] for index in members}
            twins = {index: twin for index, twin in twins.items() if self._splits[twin] != split}
            if not twins:
                continue
            pairs = _few((f"{self._items[index].name} of {self._items[twins[index]].name}" for index in twins), 3)
            if split == "train" and len(twins) == len(members):
                raise DataError(
                    f"All the training {self._terms.samples} are copies of val or test {self._terms.samples}: {pairs}. "
                    "Give those splits data of their own, or give copies=ignore to score on the training data."
                    f"{self._near_copy_remedy}"
                )
            later = "val or test" if split == "train" else "test"
            self._findings.append(
                f"{len(twins):,} {split} {self._terms.samples} are copies or near copies of {later} "
                f"{self._terms.samples}, and are left out: {pairs}.{self._near_copy_remedy}"
            )
            for index in twins:
                self._splits[index] = None

    def _leave_out_test(self) -> None:
        """The data's own test split is in no fold. It is for the folds' models together."""
        for index in self._members("test"):
            self._splits[index] = None

    def _hold_out_fold(self, num_folds: int, fold: int) -> None:
        """Make one fold the test split. What has shaped the weights in `init_from` is in no fold."""
        self._items = [
            item._replace(earlier_split=None) if item.earlier_split == "test" else item for item in self._items
        ]
        pool = self._members("train")
        clusters = {
            name: indices
            for name, indices in _clusters(self._items, self._copies, pool, by_group=self._has_groups).items()
            if not any(self._items[index].earlier_split for index in indices)
        }
        num_seen = len(pool) - sum(map(len, clusters.values()))
        if len(clusters) < num_folds * self._terms.fewest_groups:
            raise self._too_few_for_folds_error(num_folds, len(clusters), num_seen)
        if num_seen:
            self._findings.append(
                f"{num_seen:,} {self._terms.samples} are in no fold, and are not scored: they, their copies or their "
                f"{self._terms.groups} have shaped the weights in init_from."
            )
        classes = {name: [self._items[index].stratum for index in indices] for name, indices in clusters.items()}
        folds = assign_folds(classes, num_folds, self._seed, fewest=self._terms.fewest_groups)
        held = [index for name, indices in clusters.items() if folds[name] == fold for index in indices]
        self._move_from_train(held, "test")

        trained_classes = {self._items[index].stratum for index in self._members("train")}
        if unseen := [self._items[index].name for index in held if self._items[index].stratum not in trained_classes]:
            self._findings.append(
                f"{len(unseen):,} held-out {self._terms.samples} are of a class that no other fold has, so it was not "
                f"trained on: {_few(unseen, 3)}."
            )

    def _too_few_for_folds_error(self, num_folds: int, num_clusters: int, num_seen: int) -> DataError:
        units = self._terms.groups if self._has_groups else self._terms.samples
        text = (
            f"folds={num_folds} needs {num_folds * self._terms.fewest_groups:,} {units} or more, with copies counted "
            f"once, and there are {num_clusters:,}"
        )
        text += " that the run in init_from has not seen." if num_seen else "."
        if (most_folds := num_clusters // self._terms.fewest_groups) > 1:
            text += f" Give folds={most_folds} or fewer."
        if self._has_groups:
            text += f" {self._terms.group_remedy}"
        return DataError(text.strip())

    def _keep_earlier_splits(self, shares: Mapping[str, float]) -> dict[str, float]:
        """Hold out what the earlier run held out. Return the shares that are still to be held out."""
        pool = self._members("train")
        if not ("val" in shares or self._is_branch) or not any(item.earlier_split for item in self._items):
            return dict(shares)
        given_splits = set(self._splits)
        clusters = [*_clusters(self._items, self._copies, pool, by_group=False).values()]
        if self._has_groups:
            clusters += _clusters(self._items, self._copies, pool, by_group=True).values()
        for indices in clusters:
            earlier = {self._items[index].earlier_split for index in indices} - {None}
            if earlier and "train" not in earlier:
                self._move_from_train(indices, "test" if "test" in earlier else "val")
        for index in pool:  # also where the earlier run parted a group
            self._move_from_train([index], self._items[index].earlier_split or "train")

        held = [index for index in pool if self._splits[index] != "train"]
        if held:
            new_count = sum(self._items[index].earlier_split is None for index in held)
            earlier_run = "the parent run" if self._is_branch else "the run in init_from"
            text = f"{len(held) - new_count:,} {self._terms.samples} that {earlier_run} held out stay held out."
            if new_count:
                text += f" So do {new_count:,} new ones, which are their copies or share their groups."
            self._findings.append(text)
        for index in held:
            if self._is_branch and self._splits[index] in given_splits:  # the data's own split stays as it is
                self._splits[index] = None
        counts = Counter(self._splits[index] for index in held)
        return {split: share for split, share in shares.items() if counts[split] < share * len(pool) / 4}

    def _move_from_train(self, indices: Iterable[int], split: str) -> None:
        for index in indices:
            if self._splits[index] == "train":
                self._splits[index] = split

    def _hold_out(self, shares: Mapping[str, float]) -> None:
        """Hold out whole groups, or if they are too few, single samples with their copies."""
        if not shares:
            return
        pool = self._members("train")
        has_enough_groups = self._has_groups and len(self._groups("train")) > len(shares)
        if has_enough_groups and self._try_to_hold_out(pool, shares, by_group=True):
            return
        if self._terms.fewest_groups > 1 or not self._try_to_hold_out(pool, shares, by_group=False):
            raise self._too_few_error(pool, shares)
        if groups := self._groups("train"):
            self._findings.append(
                f"The training data has too few {self._terms.groups} ({_few(sorted(groups))}) to hold out whole "
                f"ones, so single {self._terms.samples} are held out. The score may not hold for new "
                f"{self._terms.groups}."
            )

    def _try_to_hold_out(self, pool: Sequence[int], shares: Mapping[str, float], *, by_group: bool) -> bool:
        """Move clusters of the pool to each split in `shares`. If one would stay empty, move none and return false."""
        clusters = _clusters(self._items, self._copies, pool, by_group=by_group)
        unseen = {
            name: indices
            for name, indices in clusters.items()
            if not any(self._items[index].earlier_split for index in indices)
        }
        # What the earlier run has seen stays in train. With `init_from` it does not if the rest is too little.
        kept_for_training = 1 if len(unseen) == len(clusters) else 0
        if self._is_branch or len(unseen) >= len(shares) + kept_for_training or all(map(self._members, shares)):
            clusters = unseen
        else:
            kept_for_training = 1

        held: dict[int, str] = {}
        for position, (split, share) in enumerate(shares.items()):
            kept_for_later_splits = len(shares) - position - 1
            max_clusters = len(clusters) - kept_for_training - kept_for_later_splits
            chosen = self._choose(clusters, split, share, len(pool), max_clusters)
            if not chosen and not self._members(split):
                return False
            for name in chosen:
                held |= dict.fromkeys(clusters.pop(name), split)
        for index, split in held.items():
            self._splits[index] = split
        return True

    def _choose(
        self, clusters: Mapping[str, list[int]], split: str, share: float, pool_size: int, max_clusters: int
    ) -> list[str]:
        """Return the names of the clusters to hold out for one split."""
        if self._items[0].stratum is not None:
            classes = {name: [self._items[index].stratum for index in indices] for name, indices in clusters.items()}
            return holdout.by_class(classes, share, self._seed)
        sizes = {name: len(indices) for name, indices in clusters.items()}
        min_clusters = 0 if self._members(split) else self._terms.fewest_groups
        return holdout.by_size(sizes, share * pool_size, self._seed, fewest=min_clusters, most=max_clusters)

    def _too_few_error(self, pool: Sequence[int], shares: Mapping[str, float]) -> DataError:
        if self._is_branch and any(self._items[index].earlier_split for index in pool):
            return DataError(
                f"There are too few {self._terms.samples}, or {self._terms.groups}, that the parent run was not "
                f"trained on, to hold out {' and '.join(shares)}. Add those that it held out to the data."
            )
        text = f"There are too few {self._terms.samples}, or {self._terms.groups}, to hold out {' and '.join(shares)}"
        text += ": a class needs two." if self._items[0].stratum is not None else "."
        distinct = len({self._copies[index] for index in pool})
        if distinct < len({self._items[index].source or index for index in pool}):
            text += (
                f" Only {distinct:,} of the {len(pool):,} are not copies or near copies of another. If they only look "
                "alike, give copies=exact. To part copies all the same, give copies=ignore."
            )
        return DataError(text)

    def _note_earlier_training(self) -> None:
        for split in ("val", "test"):
            if count := sum(self._items[index].earlier_split == "train" for index in self._members(split)):
                self._findings.append(
                    f"The run in init_from was trained on {count:,} of the {split} {self._terms.samples}, so the "
                    f"{split} score is optimistic."
                )

    def _note_conflicting_labels(self) -> None:
        examples: dict[int, dict[Hashable, str]] = defaultdict(dict)  # for each set of copies, a name for each class
        for item, first in zip(self._items, self._copies, strict=True):
            examples[first].setdefault(item.stratum, item.name)
        if conflicts := [" and ".join(list(names.values())[:2]) for names in examples.values() if len(names) > 1]:
            self._findings.append(
                f"{len(conflicts):,} set(s) of copies or near copies have different labels: {_few(conflicts, 3)}."
            )

    def _note_parted_look_alikes(self, look_alikes: Sequence[Sequence[int]]) -> None:
        """Name the held-out samples that look like training ones, unless their groups tell them apart."""
        trained_groups = self._groups("train")
        doubtful = set()
        for members in look_alikes:
            if not any(self._splits[index] == "train" for index in members):
                continue
            for index in members:
                group = self._items[index].group
                if self._splits[index] in ("val", "test") and (group is None or group in trained_groups):
                    doubtful.add(index)
        if doubtful:
            self._findings.append(
                f"{len(doubtful):,} val or test {self._terms.samples} look much like many training ones, as from a "
                f"fixed camera or a video: {_few((self._items[index].name for index in sorted(doubtful)), 3)}. Near "
                "copies cannot all be told among such. If they show the same subjects, give each subject a group."
            )

    def _note_few_groups(self) -> None:
        trained = self._groups("train")
        for split in ("val",) if self._settings.folds else ("val", "test"):  # the folds are scored together
            groups = self._groups(split)
            is_whole = not groups & trained and all(self._items[index].group for index in self._members(split))
            if len(trained) > 1 and is_whole and 0 < len(groups) < _FEW_GROUPS:
                self._findings.append(
                    f"The {split} split has only {len(groups)} of the {self._terms.groups}: {_few(sorted(groups))}. "
                    "Others may score differently."
                )


def _clusters(
    items: Sequence[SplitItem], copies: Sequence[int], members: Sequence[int], *, by_group: bool
) -> dict[str, list[int]]:
    """Return the sets of members that must stay together, by the name of their first one's group, file or sample."""
    first_with_tie: dict[Hashable, int] = {}
    links = []
    for position, index in enumerate(members):
        item = items[index]
        ties = {"copy": copies[index], "source": item.source, "group": item.group if by_group else None}
        for reason, value in ties.items():
            if value is not None:
                links.append((position, first_with_tie.setdefault((reason, value), position)))
    clusters = defaultdict(list)
    for index, first in zip(members, lowest_linked_indices(len(members), links), strict=True):
        item = items[members[first]]
        group = item.group if by_group else None
        clusters[group or item.source or item.name].append(index)
    return dict(clusters)


def _few(names: Iterable[str], limit: int = 8) -> str:
    """A finding names fewer than other messages do."""
    return brief_list(names, limit)
