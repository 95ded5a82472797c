"""The file in a run's folder that records what an experiment tracker has been sent."""

import json
import threading
import uuid
from pathlib import Path
from typing import Any

from treadle._run import names
from treadle._run.files import read_optional_json, write_atomically
from treadle._run.folds import is_fold_or_trial

NO_STEP = -1
"""The last step of a tracker that holds no row. A history may begin at step 0."""


class Abandoned(Exception):
    """`fit` has returned, so the sending thread may no longer write to the run's folder."""


class Receipt:
    """What a tracker has been sent, kept as `mlflow.json` or `wandb.json`. A key that is not set reads as None.

    It lies beside the checkpoints and not in them: what has been sent cannot be taken back at a resume. Its keys:

    - `id`: the run's id in the tracker.
    - `step`: the last step that the tracker is known to hold.
    - `token`: a text that identifies the run's folder.
    - `status`: the status that the tracker was last given.
    - `sending`: for MLflow, the last step and the timestamp of a request that has not been answered.
    - `names`: for MLflow, the name there of each value that is logged at steps.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values: dict[str, Any] = {
            "id": None,
            "step": NO_STEP,
            "token": _token_of(path.parent),
            **read_optional_json(path),
        }
        self._lock = threading.Lock()
        self._is_abandoned = False

    def __getitem__(self, key: str) -> Any:
        return self._values.get(key)

    @property
    def run_name(self) -> str:
        """The run's name in the tracker, such as `pets` or `pets/fold-1`."""
        folder = self.path.parent
        return f"{folder.parent.name}/{folder.name}" if is_fold_or_trial(folder) else folder.name

    def update(self, **values: object) -> None:
        """Set these keys and write the file. Raise `Abandoned` once `abandon` has been called."""
        with self._lock:
            if self._is_abandoned:
                raise Abandoned
            self._values |= values
            write_atomically(self.path, json.dumps(self._values).encode())

    def abandon(self) -> None:
        """Refuse all later writes."""
        with self._lock:
            self._is_abandoned = True


def _token_of(folder: Path) -> str:
    """Return the same token on every machine: a run in object storage may resume before its receipt was uploaded.

    A copy of the run under another name gets another token.
    """
    run_id = read_optional_json(folder / names.METADATA).get("id") or uuid.uuid4().hex
    return uuid.uuid5(uuid.NAMESPACE_OID, ascii([run_id, folder.name])).hex
