"""Copies of a run's history in MLflow and in Weights & Biases."""

import json
import math
import re
import sys
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from treadle._run.files import read_json, write_file
from treadle._run.probe import current_probe
from treadle._run.record import chosen_settings, read_record
from treadle.callbacks._hooks import Callback, Loop
from treadle.errors import SettingError, warn


class _Tracker(Callback, ABC):
    """Its id, and the last step that it was sent, are kept beside the checkpoints and not in them: what has been sent
    cannot be taken back, so a resume must not send it again."""

    def __init__(self, package: str) -> None:
        if not find_spec(package):
            raise SettingError(f"{type(self).__name__} needs a package that is not installed: pip install {package}")
        self._package, self._file = package, Path()
        self._known: dict[str, Any] = {}

    @abstractmethod
    def _open(self, known: str | None, name: str, settings: dict[str, Any]) -> str:
        """Begin a run, or go on with the one whose id is `known`. Gives its id."""

    @abstractmethod
    def _send(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def _close(self, status: str) -> None: ...

    def on_start(self, trainer: Loop) -> None:
        self._known, self._has_ended = {}, False
        self.on_eval(trainer, {})

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if not trainer.is_main or trainer.run_dir is None or current_probe.get():
            return
        with self._harmless():
            if not self._known:
                self._file = trainer.run_dir / f"{self._package}.json"
                known: dict[str, Any] = {"id": None, "step": 0, **read_json(self._file)}
                settings = chosen_settings(read_record(trainer.run_dir) or {})
                self._remember(known | {"id": self._open(known["id"], trainer.run_dir.resolve().name, settings)})
            for row in trainer.history:
                if row["step"] > self._known["step"]:
                    self._send(int(row["step"]), {k: v for k, v in row.items() if k != "step" and math.isfinite(v)})
                    self._remember(self._known | {"step": row["step"]})

    def on_end(self, trainer: Loop) -> None:
        self._has_ended = True

    def on_exit(self, trainer: Loop) -> None:
        has_failed = isinstance(sys.exception(), Exception) and not self._has_ended
        if self._known:
            with self._harmless():
                self._close("FINISHED" if self._has_ended else "FAILED" if has_failed else "KILLED")
        self._known = {}

    def _remember(self, known: dict[str, Any]) -> None:
        self._known = known
        write_file(self._file, json.dumps(known).encode())

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a server that is down must not cost a run
            warn(f"{type(self).__name__} failed, and is tried again at the next row of the history: {error}")


class MLflow(_Tracker):
    """Send the settings and the history to an MLflow `experiment`. A resume continues the same MLflow run."""

    def __init__(self, experiment: str = "treadle", *, tracking_uri: str | None = None) -> None:
        super().__init__("mlflow")
        self._experiment, self._uri = experiment, tracking_uri

    def _open(self, known: str | None, name: str, settings: dict[str, Any]) -> str:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient(self._uri)
        if known:
            client.update_run(known, "RUNNING")
            return known
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        run = client.create_run(experiment, run_name=name).info.run_id
        named = {_mlflow_name(key): str(value)[:500] for key, value in settings.items()}  # it refuses a name twice
        client.log_batch(run, params=[Param(*item) for item in named.items()])
        return run

    def _send(self, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(self._known["id"], [Metric(_mlflow_name(k), v, now, step) for k, v in values.items()])

    def _close(self, status: str) -> None:
        self._client.set_terminated(self._known["id"], status)


class WandB(_Tracker):
    """The same for Weights & Biases. `options` are those of `wandb.init`, such as `mode="offline"`."""

    def __init__(self, project: str = "treadle", **options: Any) -> None:
        super().__init__("wandb")
        self._options = {"project": project, **options}

    def _open(self, known: str | None, name: str, settings: dict[str, Any]) -> str:
        import wandb

        usual: dict[str, Any] = {"name": name, "config": settings, "dir": self._file.parent, "reinit": "create_new"}
        own: dict[str, Any] = {"id": known or self._options.get("id") or uuid.uuid4().hex[:12], "resume": "allow"}
        self._run = wandb.init(**usual | self._options | own)
        return self._run.id

    def _send(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step, commit=True)

    def _close(self, status: str) -> None:
        self._run.finish(exit_code=int(status != "FINISHED"))


def _mlflow_name(name: str) -> str:
    """MLflow takes few signs, and no path upwards. Its file store cannot hold `val/f1/daisy` beside `val/f1`."""
    return "/".join(re.sub(r"[^\w. -]|^\.|^$", "_", part.replace("/", ".")) for part in name.split("/", 1))[:250]
