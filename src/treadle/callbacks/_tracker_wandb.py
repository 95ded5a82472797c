"""A run in Weights & Biases."""

import glob
import math
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle._run.files import read_json
from treadle.callbacks._tracker_sender import NO_STEP, Receipt, Row

_SECONDS_TO_UPLOAD_AT_EXIT = 10

_BLOCK_BYTES = 1 << 15
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
_LAST_CHUNK_KINDS = (1, 4)

_folders_by_given_id: dict[str, Path] = {}


class WandBConnection:
    """It is made in the loop's thread, and reads the environment there. Its methods run in the sender's."""

    def __init__(self, receipt: Receipt, settings: dict[str, Any], options: dict[str, Any]) -> None:
        import wandb

        folder = receipt.path.parent
        defaults = {
            "project": os.environ.get("WANDB_PROJECT") or "treadle",
            "name": os.environ.get("WANDB_NAME") or folder.name,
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
            files = Path(self.run.dir).parent.parent.glob(f"offline-run-*/run-{glob.escape(self.run.id)}.wandb")
            self._logged_step = max([self._receipt["step"], *map(_last_step_in_offline_file, files)])
        else:
            self._logged_step = self.run.step - 1

    def open(self) -> int:
        return self._logged_step

    def send_settings(self) -> None:
        """They are an argument of `wandb.init`."""

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            values = {name: value for name, value in row.items() if name != "step" and math.isfinite(value)}
            self.run.log(values, step=int(row["step"]), commit=True)
            self._logged_step = int(row["step"])

    def close(self, status: str) -> None:
        if self._is_open:
            self._is_open = False
            self.run.finish(exit_code=int(status != "FINISHED"))
            self._receipt.update(step=self._logged_step)


def _last_step_in_offline_file(path: Path) -> int:
    """The package has no reader for these files. They hold its protocol buffers in LevelDB's log format."""
    last_step = NO_STEP
    with suppress(Exception), path.open("rb") as file:  # a kill may have cut its last record short
        from wandb.proto.wandb_internal_pb2 import Record

        file.seek(_CHUNK_HEADER.size)  # the file's own header is as long
        chunks = b""
        while True:
            if (left := -file.tell() % _BLOCK_BYTES) < _CHUNK_HEADER.size:
                file.read(left)
            _, length, kind = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
            chunks += file.read(length)
            if kind in _LAST_CHUNK_KINDS:
                record = Record.FromString(chunks)
                if record.HasField("history"):
                    last_step = max(last_step, record.history.step.num)
                chunks = b""
    return last_step


def _new_id(given: str | None, receipt: Receipt) -> str:
    """An id that the user gave goes to one run only: the first of this process, and of the folders beside it."""
    unique = receipt["token"][:12]
    if not given:
        return unique
    folder = receipt.path.parent
    neighbours = folder.parent.glob(f"*/{receipt.path.name}")
    is_taken = any(read_json(path).get("id") == given for path in neighbours)
    if is_taken or _folders_by_given_id.setdefault(given, folder) != folder:
        return f"{given}-{unique}"
    return given
