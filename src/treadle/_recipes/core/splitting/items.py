"""What a split knows of each sample, and which samples must stay together."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from treadle._recipes.core.splitting.copies import lowest_linked_indices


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
        split_clusters = tied_clusters(items, copies, members, by_group=True)
        if len(split_clusters) == 1 and not (pools_groups and split == "test"):
            split_clusters = tied_clusters(items, copies, members, by_group=False)
        for name, indices in split_clusters.items():
            if len({items[index].source or index for index in indices}) > 1:
                clusters |= {items[index].name: name for index in indices}
    return clusters


def tied_clusters(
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
