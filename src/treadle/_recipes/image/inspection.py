"""Opening an image recipe's samples: which of them can be used, what they hold, and what is wrong with the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from treadle._recipes.image.footage import are_frames
from treadle._recipes.image.manifest import Content, content_of
from treadle._recipes.image.samples import Sample
from treadle._vision.parallel import map_catching_data_errors
from treadle.errors import DataError

if TYPE_CHECKING:
    from treadle._recipes.image.recipe import AnyImageRecipe

T = TypeVar("T", bound=Sample)

BAD_FILES_REMEDY = "Mend or remove those files, or pass skip_bad=true to go on without them."


class SampleInspector(Generic[T]):
    """Opens samples through a recipe's `open_image`, and tells the user of bad files."""

    def __init__(self, recipe: AnyImageRecipe[T]) -> None:
        self._recipe = recipe
        self.contents: dict[str, Content] = {}
        """Of the samples that were inspected, by their names."""
        self.max_lines: int | None = 10
        """How many bad files a message lists."""
        self.adds_findings = recipe.is_new_run
        """Whether `report` adds a finding. A stored run already has those of its own data."""

    def inspect(self, samples: Sequence[T]) -> tuple[list[T], list[str]]:
        """Note the samples' contents. Return those that can be used, and what is wrong with the others."""
        return self._try_all(self._note_content, samples)

    def inspect_quietly(self, samples: Sequence[T]) -> None:
        """Note the contents of those that can be opened."""
        map_catching_data_errors(self._note_content, samples, in_order=are_frames(samples))

    def usable(self, samples: Sequence[T], *, note_contents: bool) -> list[T]:
        """Return those that can be used. Any other is an error, unless the user has asked to skip such."""
        kept, problems = self._try_all(self._note_content if note_contents else self._open, samples)
        self.refuse_or_skip(problems)
        return kept

    def refuse_or_skip(self, problems: Sequence[str]) -> None:
        """Raise a `DataError` for bad files, or with `skip_bad` only report them."""
        if problems and not self._recipe.settings.skip_bad:
            raise DataError(f"{self.shortened(problems)}\nThat is {len(problems)} problem(s). {BAD_FILES_REMEDY}")
        self.report_unusable(problems)

    def report_unusable(self, problems: Sequence[str]) -> None:
        outcome = ", and are skipped" if self._recipe.settings.skip_bad else ""
        self.report(f"file(s) cannot be used{outcome}", problems)

    def report(self, fault: str, names: Sequence[str]) -> None:
        """Name the files that have a fault, and keep that as a finding."""
        if not names:
            return
        self._recipe.say(f"{len(names):,} {fault}:\n{self.shortened([f'  {name}' for name in names])}")
        if self.adds_findings:
            ellipsis = "; ..." if len(names) > 3 else ""
            self._recipe.add_finding(f"{len(names):,} {fault}: {'; '.join(names[:3])}{ellipsis}", show=False)

    def shortened(self, lines: Sequence[str]) -> str:
        """Join the first `max_lines` lines, and say where to find the rest."""
        shown = list(lines[: self.max_lines])
        if len(shown) < len(lines):
            shown.append("... `treadle check` lists them all.")
        return "\n".join(shown)

    def _open(self, sample: T) -> None:
        self._recipe.open_image(sample)

    def _note_content(self, sample: T) -> None:
        self.contents[sample.name] = content_of(
            sample, self._recipe.open_image(sample), self._recipe.label_content(sample)
        )

    def _try_all(self, open_sample: Callable[[T], None], samples: Sequence[T]) -> tuple[list[T], list[str]]:
        errors = map_catching_data_errors(open_sample, samples, in_order=are_frames(samples))
        problems = list(dict.fromkeys(str(error) for error in errors if error is not None))
        kept = [sample for sample, error in zip(samples, errors, strict=True) if error is None]
        if problems and not kept:
            raise DataError(f"{self.shortened(problems)}\nNone of the images can be used.")
        return kept, problems
