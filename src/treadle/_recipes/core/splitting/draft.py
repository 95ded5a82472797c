"""A split while it is being made."""

from collections.abc import Iterable, Sequence

from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splitting.items import SplitItem, SplitTerms, tied_clusters
from treadle._recipes.core.wording import brief_list


class Draft:
    """Every item starts in the split that the data gives it, or in train. Each step may move some, or add a finding."""

    def __init__(
        self, items: Sequence[SplitItem], copies: Sequence[int], settings: Settings, terms: SplitTerms
    ) -> None:
        self.items = items
        self.copies = copies
        self.bursts = copies
        """Like `copies`, with the shots that may be of one burst joined too."""
        self.ties = copies
        """Like `bursts`, with the frames of a video, or of a stretch of one. What is held out never parts them."""
        self.settings = settings
        self.terms = terms
        self.splits: list[str | None] = [item.split or "train" for item in items]
        if settings.folds:
            self.splits = ["test" if item.split == "test" else "train" for item in items]
        self.seed = settings.seed if settings.split_seed is None else settings.split_seed
        self.findings: list[str] = []
        self.is_branch = bool(settings.from_checkpoint)
        """A branch goes on with its parent's run, so it never scores what that was trained on."""
        self.has_groups = len({item.group for item in items} - {None}) > 1

    def members(self, split: str) -> list[int]:
        return [index for index, name in enumerate(self.splits) if name == split]

    def groups(self, split: str) -> set[str]:
        return {group for index in self.members(split) if (group := self.items[index].group)}

    def clusters(self, members: Sequence[int], *, by_group: bool) -> dict[str, list[int]]:
        """Return the sets of members that must stay together, by name."""
        return tied_clusters(self.items, self.ties, members, by_group=by_group)

    def first_names(self, indices: Iterable[int]) -> str:
        """Return the names of a few of these items, for a message."""
        return brief_list((self.items[index].name for index in indices), 3)

    def leave_out(self, indices: Iterable[int]) -> None:
        """Put these samples in no split."""
        for index in indices:
            self.splits[index] = None

    def move_from_train(self, indices: Iterable[int], split: str) -> None:
        for index in indices:
            if self.splits[index] == "train":
                self.splits[index] = split
