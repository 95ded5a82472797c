"""A run's metadata, `run.json`: its settings and status, and where, with what and how long each attempt ran.

An attempt is one stretch of a run, from a start or a resume to an end.
"""

import platform
import re
import subprocess
import sys
import uuid
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, NotRequired

from pydantic import Field
from typing_extensions import TypedDict  # pydantic cannot use `typing`'s before Python 3.12

from treadle._migration import FORMAT
from treadle._migration.metadata import migrate_run_json
from treadle._run import names
from treadle._run.confinement import require_confined
from treadle._run.files import to_json, write_atomically
from treadle._run.reading import MAX_FILE_BYTES, parse_json, read_bytes
from treadle._run.restarts import folder_in_job, make_numbered_folder
from treadle._run.validation import Count, FiniteNumber, validate
from treadle._version import __version__
from treadle.errors import RunError

KILLED_REASON = "killed without warning"

_MAX_SKIPPED_STEPS = 200
_MAX_NAMES = 256
_LIBRARIES = ("torch", "numpy", "timm", "cv2", "PIL")


class _Attempt(TypedDict, total=False):
    started: str
    threads: Annotated[int, Field(ge=1, le=4096)]
    versions: dict


class _Change(TypedDict):
    step: Count
    change: str


class _BestValue(TypedDict):
    value: FiniteNumber | None
    epoch: Count
    step: Count


class _ModelCost(TypedDict):
    parameters: FiniteNumber
    trained: FiniteNumber
    flops: NotRequired[FiniteNumber | None]
    latency_s: NotRequired[FiniteNumber | None]


class _Parent(TypedDict):
    run: str
    """The parent's folder, relative to the branch's. If either is in a store, it is a URL or a whole path."""
    checkpoint: str
    step: Count


class _SkippedStep(TypedDict):
    step: Count
    problem: str
    suspects: list[str]
    samples: list[str]


_Settings = TypedDict("_Settings", {"validation sets": list[str]}, total=False)


class _RunJson(TypedDict):
    """The entries of `run.json` that readers rely on. The file holds more."""

    format: Count
    attempts: list[_Attempt]
    changes: list[_Change]
    settings: _Settings
    info: dict
    """Whatever the Trainer was given as `info=`."""
    step: NotRequired[Count]
    total_steps: NotRequired[Count | None]
    best: NotRequired[dict[str, _BestValue]]
    higher_is_better: NotRequired[dict]
    labels: NotRequired[dict[str, list]]
    model: NotRequired[_ModelCost]
    parent: NotRequired[_Parent]
    skipped_steps: NotRequired[list[_SkippedStep]]


def read_metadata(folder: Path) -> dict[str, Any] | None:
    """Return the validated content of a folder's `run.json` in today's format, or None if there is no such file."""
    require_confined(folder)
    path = folder / names.METADATA
    if not path.exists():
        return None
    try:
        metadata = parse_json(read_bytes(path), path)
    except RunError as error:
        raise RunError(f"{error} Move it away: the run's script or command remakes it.") from None
    require_known_format(metadata, path)
    validate(metadata, _RunJson, path)
    migrate_run_json(metadata)
    return metadata


def not_a_run_error(folder: Path) -> RunError:
    """Return the error for a folder without `run.json`."""
    return RunError(f"{folder} is not a run: {'it has no run.json' if folder.exists() else 'it does not exist'}.")


def require_known_format(content: object, path: Path) -> None:
    """Raise `RunError` if the JSON file was written in a later format than this release reads."""
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise RunError(f"{path} has format {version}, and this Treadle reads up to {FORMAT}. Upgrade Treadle.")


def failed_before_first_update(metadata: dict[str, Any]) -> bool:
    """Return whether the run failed before its first update. It then has nothing to lose by starting afresh."""
    first_step = metadata["parent"]["step"] if "parent" in metadata else 0
    return metadata.get("status") == "failed" and metadata.get("step") == first_step


def last_seen(folder: Path) -> str | None:
    """Return the time at which a run last wrote to its logs, in ISO format."""
    with suppress(OSError, ValueError, OverflowError):  # it has none, or their dates are absurd
        logs = [folder / "steps.jsonl", folder / "log.txt"]
        latest = max(path.stat().st_mtime for path in logs if path.exists())
        return datetime.fromtimestamp(latest).astimezone().isoformat(timespec="seconds")
    return None


class RunMetadata:
    """Keeps `run.json` up to date, for a run whose lock this process holds. Each method writes the file."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / names.METADATA
        identity = {"format": FORMAT, "id": uuid.uuid4().hex, "created": _now()}
        self.data: dict[str, Any] = read_metadata(folder) or {**identity, "attempts": [], "changes": []}
        self.previous: dict[str, Any] = self.data["attempts"][-1] if self.data["attempts"] else {}
        """The attempt before this one, which is empty for a new run."""

    def begin(self, step: int, conditions: dict[str, Any], changes: list[str], **fields: object) -> None:
        """Record a new attempt.

        Args:
            step: the step that it starts from.
            conditions: what it runs on, such as the device and the precision.
            changes: what differs from the attempt before, in words.
            fields: other top-level entries to set.
        """
        if self.previous and "ended" not in self.previous:  # it no longer holds the lock, and recorded no end
            self.previous |= {"ended": None, "status": "killed", "reason": KILLED_REASON}
            self.previous["last_seen"] = last_seen(self._path.parent)
        self.data["attempts"].append({"started": _now(), "from_step": step, **conditions, **_provenance()})
        self.data["changes"] += [{"step": step, "change": change} for change in changes]
        self.data |= fields
        if "skipped_steps" in self.data:  # the later ones are about to be trained again
            self.data["skipped_steps"] = [entry for entry in self.data["skipped_steps"] if entry["step"] <= step]
        self.update(format=FORMAT, status="running", reason=None, step=step)

    def forget_start(self) -> None:
        """Drop what an earlier start has recorded of the run's origin, when the run begins afresh."""
        for key in ("parent", "skipped_steps"):
            self.data.pop(key, None)
        self.data["changes"] = []

    def note_skipped_step(self, step: int, problem: str, suspects: list[str], samples: list[str]) -> None:
        """Record a step that `skip_nonfinite` has skipped. Past the first few hundred, `log.txt` alone has them."""
        entries = self.data.get("skipped_steps", [])
        if len(entries) < _MAX_SKIPPED_STEPS:
            entry = {
                "step": step,
                "problem": problem,
                "suspects": suspects[:_MAX_NAMES],
                "samples": samples[:_MAX_NAMES],
            }
            self.update(skipped_steps=[*entries, entry])

    def note_change(self, step: int, change: str) -> None:
        """Record a change that came in the middle of an attempt."""
        entry = {"step": step, "change": change}
        if entry not in self.data["changes"]:  # a resume may repeat the step
            self.update(changes=[*self.data["changes"], entry])

    def end(self, status: str, reason: str, step: int, **fields: object) -> None:
        """Record how and why the attempt ended."""
        self.data["attempts"][-1] |= {"ended": _now(), "to_step": step, "status": status, "reason": reason}
        self.update(status=status, reason=reason, step=step, **fields)

    def update(self, **fields: object) -> None:
        """Set top-level entries."""
        self.data |= fields
        self.data["attempts"] = self.data.pop("attempts")  # the long part last, for a person who opens the file
        content = to_json(self.data, indent=2).encode() + b"\n"
        if len(content) > MAX_FILE_BYTES:
            raise RunError(f"{self._path} would be over the limit of {MAX_FILE_BYTES:,} bytes. Keep less in info=.")
        parse_json(content, self._path)  # what is nested too deeply to be read must not be written
        write_atomically(self._path, content, durable=True)


def default_folder(name: str) -> Path:
    """Make a dated folder under `runs/`. In a job that may be restarted, return one that the command finds again."""
    stem = Path("runs", re.sub(r"[^\w-]", "_", name))
    try:
        return folder_in_job(stem) or make_numbered_folder(Path(f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"))
    except OSError as error:
        raise RunError(f"Cannot make {error.filename}: {error.strerror}. Name a folder for the run.") from None


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def _provenance() -> dict[str, object]:
    """Return the host, the versions of the libraries that are loaded, and the git commit."""
    versions = {"treadle": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        if module := sys.modules.get(name):
            versions[name] = str(getattr(module, "__version__", ""))
    return {"host": platform.node(), "platform": platform.platform(), "versions": versions, "git": _git_commit()}


def _git_commit() -> str | None:
    """Return the commit of the working directory's repository, with `-dirty` if tracked files differ from it."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.TimeoutExpired):
        # A repository's configuration can name programs for git to run, and one within a run may be a stranger's.
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (folder / names.METADATA).exists() or (folder / names.SWEEP).exists():
                return None
        return subprocess.run(command, capture_output=True, timeout=5).stdout.decode().strip() or None
    return None
