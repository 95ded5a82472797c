"""The conditions of a run: the device, the precision, the versions and so on.

They decide the last bits of a result, but not what is computed. So a resume may change them, with a warning.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

import torch

from treadle._distributed.devices import local_world_size
from treadle._version import __version__

StoredConditions = TypedDict(
    "StoredConditions",
    {
        "device": str,
        "processes": int,
        "torch": str,
        "treadle": str,
        "precision": str,
        "micro_batch": int | None,
        "deterministic": bool,
        "parallel": str,
        "processes per node": NotRequired[int],  # with hybrid sharding
        "invariant": bool,
        "sync_batchnorm": bool,
        "compile": bool | str,
        "data content": str | None,
        "threads": int,
    },
)
"""The conditions of one attempt in `run.json`."""


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The conditions that hold for a Trainer's whole life. All but `processes` are its arguments."""

    device: torch.device
    processes: int
    precision: Literal["fp32", "tf32", "bf16", "fp16"]
    deterministic: bool
    parallel: Literal["ddp", "fsdp", "hsdp"]
    invariant: bool
    sync_batchnorm: bool
    compile: bool | Literal["graphs"]

    @property
    def is_on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def threads(self) -> int:
        """The CPU threads of a new run. Their number changes the order of a sum, and launchers set it by the ranks."""
        return 1 if self.invariant else torch.get_num_threads()

    def as_stored(self, *, micro_batch: int | None, data_content: str | None, threads: int) -> StoredConditions:
        """Return them for `run.json`, with the versions and with the conditions that the session adds."""
        stored: StoredConditions = {
            "device": self.device.type,
            "processes": self.processes,
            "torch": torch.__version__,
            "treadle": __version__,
            "precision": self.precision,
            "micro_batch": micro_batch,
            "deterministic": self.deterministic,
            "parallel": self.parallel,
            "invariant": self.invariant,
            "sync_batchnorm": self.sync_batchnorm,
            "compile": self.compile,
            "data content": data_content,
            "threads": threads,
        }
        if self.parallel == "hsdp" and self.processes > 1:
            stored["processes per node"] = local_world_size()
        return stored


def changed_conditions(previous_attempt: Mapping[str, Any], conditions: StoredConditions) -> list[str]:
    """Return `name: old -> new` for each condition that differs from the previous attempt's."""
    previous = {**previous_attempt.get("versions", {}), **previous_attempt}
    changes = []
    for name, value in conditions.items():
        if name == "threads":  # a resume keeps them, unless the number of processes has changed
            continue
        if name == "processes" and conditions["invariant"] and previous.get("invariant"):
            continue
        if previous.get(name, value) != value:
            changes.append(f"{name}: {previous[name]} -> {value}")
    return changes
