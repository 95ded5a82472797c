"""A run in MLflow."""

import json
import math
import os
import re
import time
from typing import Any
from urllib.parse import urlparse

from treadle.callbacks._tracker_sender import NO_STEP, Receipt, Row

_TOKEN_TAG = "treadle.token"
"""The tag by which a run's folder finds its MLflow run, if it died before it could note the id."""


class MLflowConnection:
    """It is made in the loop's thread, and reads the environment there. Its methods run in the sender's."""

    def __init__(
        self, receipt: Receipt, settings: dict[str, Any], experiment: str | None, tracking_uri: str | None
    ) -> None:
        import mlflow

        self._receipt = receipt
        self._settings = settings
        self._uri = tracking_uri or mlflow.get_tracking_uri()
        self._experiment_name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment_id = None if self._experiment_name else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._given_run_id = os.environ.get("MLFLOW_RUN_ID")
        self._given_tags = os.environ.get("MLFLOW_RUN_CONTEXT") or "{}"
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
        return self._receipt["step"]

    def send_settings(self) -> None:
        from mlflow.entities import Param

        present = self._client.get_run(self._receipt["id"]).data.params  # MLflow refuses another value for a name
        named = {_mlflow_name(key): str(value)[:500] for key, value in self._settings.items()}
        if params := [Param(name, value) for name, value in named.items() if name not in present]:
            self._client.log_batch(self._receipt["id"], params=params)

    def send(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        run_id = self._receipt["id"]
        values = {
            (_mlflow_name(name), int(row["step"])): value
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
        self._receipt.update(sending=[max(last_step, last_tried), timestamp])
        if values:
            self._client.log_batch(
                run_id, [Metric(name, value, timestamp, step) for (name, step), value in values.items()]
            )
        self._receipt.update(step=last_step, sending=[last_tried, timestamp] if last_tried > last_step else None)

    def close(self, status: str) -> None:
        if self._client and self._receipt["id"]:
            self._client.set_terminated(self._receipt["id"], status)

    def _exists(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _find_or_create_run(self) -> str:
        client = self._client
        token = self._receipt["token"]
        tags = {**json.loads(self._given_tags), _TOKEN_TAG: token}
        experiment_id = self._experiment_id
        if self._given_run_id:
            given = client.get_run(self._given_run_id)
            if given.data.tags.get(_TOKEN_TAG, token) == token:
                for key, value in tags.items():
                    client.set_tag(self._given_run_id, key, value)
                return self._given_run_id
            tags["mlflow.parentRunId"] = self._given_run_id  # it holds another run's history
            experiment_id = given.info.experiment_id
        if not experiment_id:
            name = self._experiment_name or "treadle"
            found = client.get_experiment_by_name(name)
            experiment_id = found.experiment_id if found else client.create_experiment(name)
        if runs := client.search_runs([experiment_id], f"tags.`{_TOKEN_TAG}` = '{token}'"):
            return runs[0].info.run_id
        self._receipt.update()  # a thread that was abandoned meanwhile stops here, and leaves no empty run
        run_name = tags.get("mlflow.runName", self._receipt.path.parent.name)
        return client.create_run(experiment_id, tags=tags, run_name=run_name).info.run_id


def _mlflow_name(name: str) -> str:
    """MLflow takes few signs, and no path upwards. Its file store cannot hold `val/f1/daisy` beside `val/f1`."""
    return "/".join(re.sub(r"[^\w. -]|^\.|^$", "_", part.replace("/", ".")) for part in name.split("/", 1))[:250]
