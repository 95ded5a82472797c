"""`run.json`: a run's settings, where and with what each attempt ran, and why it ended."""

import platform
import re
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from treadle._run.confinement import require_confined
from treadle._run.files import to_json, write_file
from treadle._run.reading import COUNT, MOST_BYTES, NUMBER_OR_NONE, parse_json, read_whole, shaped
from treadle._run.restarts import folder_in_job, new_folder
from treadle._version import __version__
from treadle.errors import RunError

FORMAT = 2
"""The version of the run folder's layout and of every file in it."""

_SHAPE = {
    "format": COUNT,
    "attempts": [{"started?": str, "threads?": range(1, 4097), "versions?": dict}],
    "changes": [{"step": COUNT, "change": str}],
    "settings": {"validation sets?": [str]},
    "info": dict,
    "step?": COUNT,
    "total_steps?": (COUNT, None),
    "best?": {"*": {"value": NUMBER_OR_NONE, "epoch": COUNT, "step": COUNT}},
    "higher_is_better?": dict,
    "labels?": {"*": list},
    "model?": {"parameters": float, "trained": float, "flops?": NUMBER_OR_NONE, "latency_s?": NUMBER_OR_NONE},
}


def read_metadata(folder: Path) -> dict[str, Any] | None:
    require_confined(folder)
    path = folder / "run.json"
    if not path.exists():
        return None
    try:
        record = parse_json(read_whole(path), path)
    except RunError as error:
        raise RunError(f"{error} Move it away: the run's script or command remakes it.") from None
    check_format(record, path)
    return shaped(record, _SHAPE, path)


def not_a_run(folder: Path) -> RunError:
    return RunError(f"{folder} is not a run: {'it has no run.json' if folder.exists() else 'it does not exist'}.")


def check_format(content: Any, path: Path) -> None:
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise RunError(f"{path} has format {version}, and this Treadle reads up to {FORMAT}. Upgrade Treadle.")


def failed_untrained(record: dict[str, Any]) -> bool:
    """Whether the run failed before its first update. It then has nothing to lose by starting afresh."""
    return record.get("status") == "failed" and record.get("step") == 0


def chosen_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Those that a person would compare: the command's as they are written, or what is known of a script's."""
    info = record.get("info", {})
    slim = {f"slim {key}": value for key, value in info["slim"].items()} if isinstance(info.get("slim"), dict) else {}
    if isinstance(info.get("settings"), dict) and "recipe" in info:
        return {"recipe": info["recipe"], "data": info.get("data"), **info["settings"], **slim}
    attempt = (record.get("attempts") or [{}])[-1]
    machine = {key: attempt[key] for key in ("device", "processes", "precision", "micro_batch") if key in attempt}
    return record.get("settings", {}) | machine | {key: own for key, own in info.items() if key != "slim"} | slim


def last_seen(folder: Path) -> str | None:
    """When a run last wrote to its logs."""
    with suppress(OSError, ValueError, OverflowError):  # it has none, or their dates are absurd
        latest = max(path.stat().st_mtime for name in ("steps.jsonl", "log.txt") if (path := folder / name).exists())
        return datetime.fromtimestamp(latest).astimezone().isoformat(timespec="seconds")
    return None


class RunMetadata:
    """The record of a run whose lock we hold. An attempt is one stretch of it, from a start or resume to an end."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "run.json"
        self.data = read_metadata(folder) or {"format": FORMAT, "created": _now(), "attempts": [], "changes": []}
        self.previous: dict[str, Any] = self.data["attempts"][-1] if self.data["attempts"] else {}

    def begin(self, step: int, conditions: dict[str, Any], changes: list[str], **fields: Any) -> None:
        if self.previous and "ended" not in self.previous:  # it held the lock, and never said goodbye
            self.previous |= {"ended": None, "status": "killed", "reason": "killed without warning"}
            self.previous["last_seen"] = last_seen(self._path.parent)
        self.data["attempts"].append({"started": _now(), "from_step": step, **conditions, **_provenance()})
        self.data["changes"] += [{"step": step, "change": change} for change in changes]
        self.update(format=FORMAT, status="running", reason=None, step=step, **fields)

    def note_change(self, step: int, change: str) -> None:
        entry = {"step": step, "change": change}
        if entry not in self.data["changes"]:  # a resume may come by it again
            self.update(changes=[*self.data["changes"], entry])

    def end(self, status: str, reason: str, step: int, **fields: Any) -> None:
        self.data["attempts"][-1] |= {"ended": _now(), "to_step": step, "status": status, "reason": reason}
        self.update(status=status, reason=reason, step=step, **fields)

    def update(self, **fields: Any) -> None:
        self.data |= fields
        self.data["attempts"] = self.data.pop("attempts")  # the long part last, for a person who opens the file
        content = to_json(self.data, indent=2).encode() + b"\n"
        if len(content) > MOST_BYTES:
            raise RunError(f"{self._path} would be over the limit of {MOST_BYTES:,} bytes. Keep less in info=.")
        parse_json(content, self._path)  # what is nested too deeply to be read must not be written
        write_file(self._path, content, durable=True)


def default_folder(name: str) -> Path:
    """A new dated folder under `runs/`. In a job that may be restarted, one that the same command finds again."""
    stem = Path("runs", re.sub(r"[^\w-]", "_", name))
    try:
        return folder_in_job(stem) or new_folder(Path(f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"))
    except OSError as error:
        raise RunError(f"Cannot make {error.filename}: {error.strerror}. Name a folder for the run.") from None


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def _provenance() -> dict[str, Any]:
    loaded = {name: sys.modules.get(name) for name in ("torch", "numpy", "timm", "cv2", "PIL")}
    versions = {name: str(getattr(module, "__version__", "")) for name, module in loaded.items() if module}
    return {
        "host": platform.node(),
        "platform": platform.platform(),
        "versions": {"treadle": __version__, "python": platform.python_version(), **versions},
        "git": _git_commit(),
    }


def _git_commit() -> str | None:
    """The commit of the working directory's repository, with `-dirty` if tracked files differ from it."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.TimeoutExpired):
        # A repository's configuration can name programs for git to run, and one within a run may be a stranger's.
        places = Path.cwd(), *Path.cwd().parents
        if not any((place / name).exists() for place in places for name in ("run.json", "sweep.json")):
            return subprocess.run(command, capture_output=True, timeout=5).stdout.decode().strip() or None
    return None
