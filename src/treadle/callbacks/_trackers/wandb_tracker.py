"""The Weights & Biases (wandb) experiment tracker: the callback, and its calls to the `wandb` package."""

import glob
import math
import os
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle._logging.parent_run import Parent
from treadle._run.files import read_optional_json
from treadle._run.text import printable
from treadle.callbacks._trackers.logged_steps import Row
from treadle.callbacks._trackers.receipt import NO_STEP, Receipt
from treadle.callbacks._trackers.sender import Connection, FinalStatus
from treadle.callbacks._trackers.tracker import DEFAULT_NAME, DefaultName, _Tracker

_SECONDS_TO_UPLOAD_AT_EXIT = 10
_MAX_TAG_LENGTH = 64

# LevelDB's log format, which offline runs are stored in.
_BLOCK_BYTES = 1 << 15
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, type
_LAST_CHUNK_TYPES = (1, 4)  # a whole record, or the last chunk of one

_folders_by_requested_id: dict[str, Path] = {}


class WandB(_Tracker):
    """Send the run's settings, history and steps to Weights & Biases. A resume continues the same W&B run.

    Args:
        project: the project's name. If it is not given, `WANDB_PROJECT` replaces the default.
        options: other arguments of `wandb.init`, such as `mode="offline"`.
    """

    def __init__(self, project: str = DEFAULT_NAME, **options: Any) -> None:
        super().__init__("wandb")
        self._options = options if isinstance(project, DefaultName) else {"project": project, **options}

    @property
    def _run(self) -> Any:
        """The latest `wandb.Run`."""
        return self._connection.run

    def _connect(self, receipt: Receipt, settings: Mapping[str, object], parent: Parent | None) -> Connection:
        self._connection = WandBConnection(receipt, settings, parent, self._options)
        return self._connection


class WandBConnection:
    """One W&B run. It is made in the loop's thread and reads the environment there. The sender's thread calls it."""

    def __init__(
        self, receipt: Receipt, settings: Mapping[str, object], parent: Parent | None, options: dict[str, Any]
    ) -> None:
        import wandb

        folder = receipt.path.parent
        defaults = {
            "project": os.environ.get("WANDB_PROJECT") or "treadle",
            "name": os.environ.get("WANDB_NAME") or receipt.run_name,
            "dir": os.environ.get("WANDB_DIR") or folder,
            "resume": os.environ.get("WANDB_RESUME") or "allow",
            "config": settings,
            "reinit": "create_new",
        }
        if "finish_timeout" in wandb.Settings.model_fields:  # or a dead server would hold the interpreter's exit
            seconds = float(os.environ.get("WANDB_FINISH_TIMEOUT") or _SECONDS_TO_UPLOAD_AT_EXIT)
            defaults["settings"] = {"finish_timeout": seconds, "finish_timeout_raises": True}
        self._options: dict[str, Any] = defaults | options
        if receipt["id"]:
            self._options |= {"id": receipt["id"], "resume": "allow"}
        else:
            self._options["id"] = _new_id(options.get("id") or os.environ.get("WANDB_RUN_ID"), receipt)
        self._receipt = receipt
        self._parent = parent
        self.run: Any = None
        self._is_open = False
        self._logged_step = NO_STEP
        self.is_local = (options.get("mode") or os.environ.get("WANDB_MODE")) in ("offline", "dryrun", "disabled")

    def prepare(self) -> None:
        import wandb

        if self._is_open:
            return
        self._receipt.update(id=self._options["id"])
        self.run = wandb.init(**self._options)
        self._is_open = True
        self._options["resume"] = "allow"
        # `log` only queues a row, so after a kill only the server, or the offline file, knows which ones it got.
        if self.run.disabled:
            self._logged_step = self._receipt["step"]
        elif self.run.offline:
            wandb_folder = Path(self.run.dir).parent.parent
            files = wandb_folder.glob(f"offline-run-*/run-{glob.escape(self.run.id)}.wandb")
            self._logged_step = max([self._receipt["step"], *map(_last_step_in_offline_file, files)])
        else:
            self._logged_step = self.run.step - 1

    def open(self) -> int:
        return self._logged_step

    def send_settings(self) -> None:
        """Add a branch's tag to those that the run has. The settings are an argument of `wandb.init`."""
        if self._parent:
            tag = f"parent:{printable(self._parent.name)}"[:_MAX_TAG_LENGTH]
            self.run.tags = tuple(dict.fromkeys([*(self.run.tags or ()), tag]))

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            values = {name: value for name, value in row.items() if name != "step" and math.isfinite(value)}
            self.run.log(values, step=int(row["step"]), commit=True)
            self._logged_step = int(row["step"])

    def close(self, status: FinalStatus) -> None:
        if self._is_open:
            self._is_open = False
            self.run.finish(exit_code=int(status != "FINISHED"))
            self._receipt.update(step=self._logged_step)


def _last_step_in_offline_file(path: Path) -> int:
    """Return the last step that an offline run's file holds.

    The package has no reader for these files. They hold its protocol buffers in LevelDB's log format.
    """
    last_step = NO_STEP
    with suppress(Exception), path.open("rb") as file:  # a kill may have cut its last record short
        from wandb.proto.wandb_internal_pb2 import Record

        file.seek(_CHUNK_HEADER.size)  # the file's own header is as long
        chunks = b""
        while True:
            rest_of_block = -file.tell() % _BLOCK_BYTES
            if rest_of_block < _CHUNK_HEADER.size:  # padding
                file.read(rest_of_block)
            _, length, chunk_type = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
            chunks += file.read(length)
            if chunk_type in _LAST_CHUNK_TYPES:
                record = Record.FromString(chunks)
                if record.HasField("history"):
                    last_step = max(last_step, record.history.step.num)
                chunks = b""
    return last_step


def _new_id(requested_id: str | None, receipt: Receipt) -> str:
    """Return the id for a new W&B run.

    An id that the user asked for goes to one run only: the first of this process, and of the folders beside it.
    """
    unique_id = receipt["token"][:12]
    if not requested_id:
        return unique_id
    folder = receipt.path.parent
    neighbours = folder.parent.glob(f"*/{receipt.path.name}")
    is_taken = any(read_optional_json(path).get("id") == requested_id for path in neighbours)
    if is_taken or _folders_by_requested_id.setdefault(requested_id, folder) != folder:
        return f"{requested_id}-{unique_id}"
    return requested_id
