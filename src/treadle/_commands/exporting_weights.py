"""`treadle.export_weights`, and `treadle export` to a `.safetensors` file: a run's weights as one ordinary file."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from treadle._checkpoint.paths import is_checkpoint, require_run_or_checkpoint
from treadle._checkpoint.sources import StoredWeights, read_from_folder
from treadle._checkpoint.tensorfile import Snapshot
from treadle._commands.best_weights import describe_weights
from treadle._commands.console import say
from treadle._remote import reading
from treadle._remote.location import local_path
from treadle._run.files import require_local
from treadle._run.outputs import require_replaceable, stream_output
from treadle._run.text import format_amount
from treadle.errors import SettingError, warn


def export_weights(run: str | Path, out: str | Path, *, weights: str | None = None) -> None:
    """Write a run's best weights as one safetensors file, with every key of the model's `state_dict`.

    Args:
        run: the folder or URL of a run, or of a checkpoint for that step's weights.
        out: the `.safetensors` file to write. It may replace an earlier export, and no other file.
        weights: other weights than the best, such as `"last"`, `"ema"` or a label of `keep_weights`.
    """
    require_local(out, "An output")
    out = Path(out).expanduser()
    if out.suffix.lower() != ".safetensors":
        raise SettingError(f"{out} must be a .safetensors file.")
    require_replaceable(out)
    with reading.fetched(local_path(run), reading.weights(weights)) as folder:
        require_run_or_checkpoint(folder)
        stored = read_from_folder(folder, weights)
        stream_output(out, Snapshot.of(_untied(stored.weights)).write)
    _warn_of_trained_extras(stored, out)


def export_weights_and_report(run: Path, out: Path, weights: str | None) -> None:
    """Export, and print which weights were written."""
    export_weights(run, out, weights=weights)
    label = weights or ("last" if is_checkpoint(run) else None)
    description = f"{label!r} weights" if label else describe_weights(run)
    say(f"Wrote the {description} to {out} ({format_amount(out.stat().st_size)}B).")


def _untied(weights: Mapping[str, object]) -> dict[str, object]:
    """Give each key a tensor of its own. A strict `load_state_dict` needs a tied weight under all of its names."""
    seen = set()
    untied = {}
    for name, value in weights.items():
        untied[name] = value.clone() if isinstance(value, Tensor) and id(value) in seen else value
        seen.add(id(value))
    return untied


def _warn_of_trained_extras(stored: StoredWeights, out: Path) -> None:
    if stored.extras.get("variables") or stored.extras.get("parameters"):
        warn(
            f"{out} holds the model's state_dict, and training has also changed values outside that. To get those "
            "too, load the run itself, with treadle.load or trainer.load."
        )
