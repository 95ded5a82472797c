"""The "Hardest samples" section of a run's report: the highest losses, and for a recipe their pictures."""

from collections.abc import Iterator, Sequence
from typing import Annotated, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from treadle._report.blocks import Block, Section, display_text, format_score, section, table
from treadle._report.folder import RunFolder
from treadle._run.validation import Count, FiniteNumber

EXAMPLES_FILE = "hardest-examples.json"

# These limits keep the page small, whatever the file holds.
_MAX_SPLITS = 3
_MAX_EXAMPLES = 12
_MAX_PICTURES = 3
_MAX_COLOURS = 60
_Base64Jpeg = Annotated[str, Field(pattern=r"^/9j/[A-Za-z0-9+/=]*$", max_length=400_000)]
_Colour = Annotated[list[Annotated[int, Field(ge=0, le=255)]], Field(min_length=3, max_length=3)]


class HardSample(TypedDict):
    """An entry of `hardest.json`."""

    name: object
    loss: FiniteNumber | None
    index: NotRequired[Count]
    """Its index in its data set."""


class StoredExample(TypedDict):
    name: object
    loss: FiniteNumber | None
    truth: str
    prediction: str
    pictures: dict[str, _Base64Jpeg]
    """By their captions."""


class StoredExamples(TypedDict):
    """The content of `hardest-examples.json`."""

    examples: dict[str, list[StoredExample]]
    """By their split."""
    colours: dict[str, _Colour]
    """The legend of their pictures."""
    side: NotRequired[Count]
    """The pictures' longer side."""


def read_hardest(run: RunFolder) -> dict[str, list[HardSample]]:
    """Return the samples with the highest losses in each set, the highest first."""
    return run.read_optional("hardest.json", dict[str, list[HardSample]]) or {}


def hardest_samples(run: RunFolder) -> Section:
    """Return a gallery for each set of a recipe's run that has ended, and a table for each set of any run."""
    has_ended = run.status in ("finished", "stopped")
    stored = run.read_optional(EXAMPLES_FILE, StoredExamples) if has_ended else None
    note = "The highest losses. Look at these files: wrong labels end up here."
    galleries = []
    if stored:
        galleries = list(_galleries(stored))
        note += (
            " The last weights made the predictions, before any calibration, so treadle predict may differ."
            " A training sample is augmented, and its loss is a running mean."
        )
    tables = [_loss_table(set_name, samples) for set_name, samples in read_hardest(run).items()]
    return section("Hardest samples", [*galleries, *tables], note)


def _galleries(stored: StoredExamples) -> Iterator[Block]:
    colours = [[display_text(name), colour] for name, colour in list(stored["colours"].items())[:_MAX_COLOURS]]
    for split, examples in list(stored["examples"].items())[:_MAX_SPLITS]:
        entries = [_gallery_entry(example) for example in examples[:_MAX_EXAMPLES]]
        title = display_text(f"Truth and prediction: {split}")
        yield {
            "kind": "examples",
            "title": title,
            "examples": entries,
            "colours": colours,
            "side": stored.get("side", 0),
        }


def _gallery_entry(example: StoredExample) -> dict[str, object]:
    pictures = list(example["pictures"].items())[:_MAX_PICTURES]
    return {
        "name": display_text(example["name"]),
        "loss": "not finite" if example["loss"] is None else format_score(example["loss"]),
        "truth": display_text(example["truth"]),
        "prediction": display_text(example["prediction"]),
        "pictures": [[display_text(caption), jpeg] for caption, jpeg in pictures],
    }


def _loss_table(set_name: str, samples: Sequence[HardSample]) -> Block | None:
    full_bar = max((abs(sample["loss"] or 0) for sample in samples), default=0) or 1
    rows = []
    for sample in samples:
        loss = sample["loss"]
        cell = ("not finite", 1) if loss is None else (format_score(loss), loss / full_bar)
        rows.append([sample["name"], cell])
    return table(display_text(set_name), ["sample", "loss"], rows, numeric=True, short=True)
