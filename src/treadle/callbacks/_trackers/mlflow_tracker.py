"""The MLflow experiment tracker: the callback, and its calls to the MLflow client."""

import json
import math
import os
import re
import time
from collections.abc import Mapping
from itertools import chain, count
from typing import Any
from urllib.parse import urlparse

from treadle._logging.parent_run import Parent
from treadle._run.text import printable
from treadle.callbacks._trackers.logged_steps import STEP_PREFIX, Row
from treadle.callbacks._trackers.receipt import NO_STEP, Receipt
from treadle.callbacks._trackers.sender import Connection, FinalStatus
from treadle.callbacks._trackers.tracker import DEFAULT_NAME, DefaultName, _Tracker

_MAX_NAME_LENGTH = 250
_MAX_PARAM_LENGTH = 500
_TOKEN_TAG = "treadle.token"
"""The tag by which a run's folder finds its MLflow run, if it died before it could note the id."""
_PROGRESS_TAG = "treadle.progress"
"""The receipt's `step` and `sending`. A run that resumes from object storage has an older receipt than this."""


class MLflow(_Tracker):
    """Send the run's settings, history and steps to MLflow. A resume continues the same MLflow run.

    Args:
        experiment: the experiment's name. If it is not given, `MLFLOW_EXPERIMENT_NAME` or `MLFLOW_EXPERIMENT_ID`
            replaces the default.
        tracking_uri: the server or the store. By default MLflow's own choice, such as `MLFLOW_TRACKING_URI`.
    """

    def __init__(self, experiment: str = DEFAULT_NAME, *, tracking_uri: str | None = None) -> None:
        super().__init__("mlflow")
        self._experiment = None if isinstance(experiment, DefaultName) else experiment
        self._tracking_uri = tracking_uri

    def _connect(self, receipt: Receipt, settings: Mapping[str, object], parent: Parent | None) -> Connection:
        return MLflowConnection(receipt, settings, parent, self._experiment, self._tracking_uri)


class MLflowConnection:
    """One MLflow run. It is made in the loop's thread and reads the environment there. The sender's thread calls it."""

    def __init__(
        self,
        receipt: Receipt,
        settings: Mapping[str, object],
        parent: Parent | None,
        experiment: str | None,
        tracking_uri: str | None,
    ) -> None:
        import mlflow

        self._receipt = receipt
        self._settings = settings
        self._parent = parent
        self._step_names: dict[str, str] = dict(receipt["names"] or {})
        self._uri = tracking_uri or mlflow.get_tracking_uri()
        self._experiment_name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment_id = None if self._experiment_name else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._env_run_id = os.environ.get("MLFLOW_RUN_ID")
        self._env_tags_json = os.environ.get("MLFLOW_RUN_CONTEXT") or "{}"
        self._client: Any = None
        self.is_local = urlparse(str(self._uri)).scheme in ("sqlite", "file")

    def prepare(self) -> None:
        from mlflow import MlflowClient

        self._client = self._client or MlflowClient(self._uri)

    def open(self) -> int:
        if self._receipt["id"] and not self._exists(self._receipt["id"]):  # it was deleted, or this is another server
            self._receipt.update(id=None, step=NO_STEP, sending=None)
        if not self._receipt["id"]:
            self._receipt.update(id=self._find_or_create_run())
        self._client.update_run(self._receipt["id"], "RUNNING")
        if progress := self._client.get_run(self._receipt["id"]).data.tags.get(_PROGRESS_TAG):
            step, last_tried, timestamp = map(int, progress.split())
            if last_tried > self._receipt["step"]:
                self._receipt.update(step=max(step, self._receipt["step"]), sending=[last_tried, timestamp])
        return self._receipt["step"]

    def send_settings(self) -> None:
        from mlflow.entities import Param

        logged = self._client.get_run(self._receipt["id"]).data.params  # MLflow refuses another value for a name
        texts = {_mlflow_name(key): str(value)[:_MAX_PARAM_LENGTH] for key, value in self._settings.items()}
        if params := [Param(name, text) for name, text in texts.items() if name not in logged]:
            self._client.log_batch(self._receipt["id"], params=params)

    def send(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        run_id = self._receipt["id"]
        values = {
            (self._metric_name(name), int(row["step"])): value
            for row in rows
            for name, value in row.items()
            if name != "step" and math.isfinite(value)
        }
        # An earlier try may have arrived unanswered, or may still arrive. The server drops a value's exact copy.
        last_tried, timestamp = self._receipt["sending"] or (NO_STEP, int(time.time() * 1000))
        for name in {name for name, step in values if step <= last_tried}:
            for metric in self._client.get_metric_history(run_id, name):
                values.pop((name, metric.step), None)
        last_step = int(rows[-1]["step"])
        sending = [max(last_step, last_tried), timestamp]
        self._receipt.update(sending=sending, names=self._step_names)
        self._client.set_tag(run_id, _PROGRESS_TAG, " ".join(map(str, [self._receipt["step"], *sending])))
        if values:
            metrics = [Metric(name, value, timestamp, step) for (name, step), value in values.items()]
            self._client.log_batch(run_id, metrics)
        unanswered = [last_tried, timestamp] if last_tried > last_step else None
        self._receipt.update(step=last_step, sending=unanswered)

    def close(self, status: FinalStatus) -> None:
        if self._client and self._receipt["id"]:
            self._client.set_terminated(self._receipt["id"], status)

    def _metric_name(self, name: str) -> str:
        """Return a value's name in MLflow. Steps' values such as `a/b` and `a.b` would share one, and are numbered."""
        if not name.startswith(STEP_PREFIX):
            return _mlflow_name(name)
        if name not in self._step_names:
            plain_name = _mlflow_name(name)
            numbered = (f"{plain_name[: _MAX_NAME_LENGTH - 10]} {number}" for number in count(2))
            taken = set(self._step_names.values())
            self._step_names[name] = next(text for text in chain([plain_name], numbered) if text not in taken)
        return self._step_names[name]

    def _exists(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _find_or_create_run(self) -> str:
        """Return the id of the run that `MLFLOW_RUN_ID` names, of the one with this folder's token, or of a new one."""
        client = self._client
        token = self._receipt["token"]
        tags = {**json.loads(self._env_tags_json), _TOKEN_TAG: token}
        if parent := self._parent:
            tags["treadle.parent"] = printable(parent.location)[:_MAX_PARAM_LENGTH]
            tags["treadle.parent_step"] = str(parent.step)
        experiment_id = self._experiment_id
        if self._env_run_id:
            env_run = client.get_run(self._env_run_id)
            if env_run.data.tags.get(_TOKEN_TAG, token) == token:
                for key, value in tags.items():
                    client.set_tag(self._env_run_id, key, value)
                return self._env_run_id
            tags["mlflow.parentRunId"] = self._env_run_id  # it holds another run's history
            experiment_id = env_run.info.experiment_id
        if not experiment_id:
            name = self._experiment_name or "treadle"
            experiment = client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        if runs := client.search_runs([experiment_id], f"tags.`{_TOKEN_TAG}` = '{token}'"):
            return runs[0].info.run_id
        self._receipt.update()  # a thread that was abandoned meanwhile stops here, and leaves no empty run
        run_name = tags.get("mlflow.runName", self._receipt.run_name)
        return client.create_run(experiment_id, tags=tags, run_name=run_name).info.run_id


def _mlflow_name(name: str) -> str:
    """Return a name that MLflow accepts: it allows few characters, and nothing that reads as a path upwards.

    Only the first slash stays, since its file store cannot hold `val/f1/daisy` beside `val/f1`.
    """
    parts = [part.replace("/", ".") for part in name.split("/", 1)]
    parts = [re.sub(r"[^\w. -]|^\.|^$", "_", part) for part in parts]
    return "/".join(parts)[:_MAX_NAME_LENGTH]
