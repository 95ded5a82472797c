"""Slimming from end to end: train with sparsity, cut, fine-tune. Each phase resumes.

The run's folder is that of the fine-tuning. The phases before it keep their files in `slimming/`.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from treadle import _codec, _seeding
from treadle._checkpoint import tensorfile
from treadle._checkpoint.sources import read_weights
from treadle._checkpoint.store import CheckpointStore
from treadle._checkpoint.weights import load_weights, unwrapped, weights_of
from treadle._checkpoint.widths import take_widths
from treadle._data.feeds import feed_for
from treadle._data.sampling.order import untouched
from treadle._data.streams.stream import rewinding
from treadle._distributed.devices import join_world
from treadle._engine import determinism
from treadle._engine.plan import FitOptions
from treadle._logging.run_logger import RunLogger
from treadle._logging.terminal import text_table
from treadle._report.comparison import comparison_rows
from treadle._report.live import LiveReport
from treadle._run.files import make_folder, to_json
from treadle._run.guards import require_still_ours
from treadle._run.inventory import inventory_of
from treadle._run.lock import Lock, require_room_for_run
from treadle._run.metadata import RunMetadata, read_metadata
from treadle._run.names import is_run, refuse_to_overwrite
from treadle._slim import channel_importance, comparison, pruning, refitting
from treadle._slim.distillation import AsObjective, Distilling, Lesson
from treadle._slim.examples import Examples
from treadle._slim.plan import CUT, SPARSE, WIDE, SlimPlan, budget, has_begun
from treadle._slim.structure import Structure, copy_of
from treadle._trainer import Trainer
from treadle.callbacks import Callback, Loop, Sparsity
from treadle.errors import SettingError, nearest, whole_number

_FOR_SCORING = ("metrics", "seed", "device", "precision", "deterministic", "micro_batch", "quiet")


def slim(
    model: nn.Module,
    optimizer: Callable[[nn.Module], Any],
    train: Any,
    val: Any,
    *,
    run_dir: str | Path,
    epochs: int,
    flops: float | None = None,
    parameters: float | None = None,
    channels: float | None = None,
    sparse_epochs: int = 1,
    sparsity: float = 1e-4,
    distil: float = 1.0,
    freeze_statistics: bool = False,
    **options: Any,
) -> nn.Module:
    """A narrower copy of a trained `model`, with its best weights. Run it again on the same `run_dir`, and it resumes.

    Args:
        optimizer: a function from a model to its optimizer.
        epochs: the length of the fine-tuning.
        flops: the share of the FLOPs to keep. Or give that of the `parameters`, or of the `channels`.
        sparse_epochs: the length of the training with `Sparsity(sparsity)` before the cut.
        distil: the weight of the loss for differing from the wide model.
        freeze_statistics: keep BatchNorm's statistics as they are, as small batches need.
        options: the `Trainer`'s, such as `loss`, `metrics` and `schedule`, and `fit`'s but `steps`.
    """
    plan = SlimPlan(*budget(flops, parameters, channels), sparse_epochs, sparsity, distil, freeze_statistics)
    slimming = Slimming(model, optimizer, train, Path(run_dir).expanduser(), plan, options)
    with slimming.run(val, epochs) as narrow:
        name, loader = next(iter(val.items())) if isinstance(val, Mapping) else ("val", val)
        slimming.compare(name, [slimming.judge(each).evaluate(loader) for each in (slimming.wide, narrow)], narrow)
    return narrow


class Slimming:
    def __init__(
        self, model: nn.Module, optimizer: Any, train: Any, folder: Path, plan: SlimPlan, options: Mapping[str, Any]
    ) -> None:
        if not callable(optimizer):
            raise SettingError("slim makes new models, so it needs a function from a model to its optimizer.")
        if "update" in options or (options.get("loss") is None) == (options.get("objective") is None):
            raise SettingError("slim needs either loss= or objective=, and cannot take update=.")
        known = {*inspect.signature(Trainer).parameters, *FitOptions.__annotations__} - {"steps"}
        for name in options.keys() - known:
            raise SettingError(f"slim has no argument {name!r}.{nearest(name, known)}")
        if isinstance(train, Iterator):
            raise SettingError("slim reads the training data several times. Pass a DataLoader or a list of batches.")
        self._optimizer, self._train, self._folder, self._plan = optimizer, train, folder, plan
        self._options = {key: value for key, value in options.items() if key not in FitOptions.__annotations__}
        self._fit = {key: value for key, value in options.items() if key not in self._options}
        loss, objective = self._options.pop("loss", None), self._options.pop("objective", None)
        self._objective = AsObjective(loss) if objective is None else objective
        self._options["info"] = {**(options.get("info") or {}), "slim": asdict(plan)}
        self.wide = copy_of(unwrapped(model)).eval()
        judge = self.judge(self.wide)
        self._say, self._device, self._world = judge.print, judge.device, join_world(judge.device)
        self._examples = Examples(
            train, self._objective, self._device, options.get("seed", 0), options.get("micro_batch")
        )
        self._cut_file, self._sparse = folder / CUT, folder / SPARSE

    def judge(self, model: nn.Module) -> Trainer:
        """A Trainer to score with."""
        options = {key: self._options[key] for key in _FOR_SCORING if key in self._options}
        return Trainer(model, objective=self._objective, **options)

    @contextmanager
    def run(self, val: Any, epochs: int, also_writes: Sequence[str] = ()) -> Iterator[nn.Module]:
        """Gives the narrow model. The folder stays locked within, for the results that are named in `also_writes`."""
        if val is None:
            raise SettingError("slim needs validation data, to choose the best weights and to show what was lost.")
        whole_number("epochs", epochs, 1)
        with ExitStack() as stack:
            if self._world.on_main(lambda: self._begin(stack, ["slim.json", *also_writes])):
                is_sparse = self._train_sparse(val)
                self._world.on_main(lambda: self._cut(is_sparse=is_sparse))
            self._world.on_main(self._tidy)
            self._fine_tune(val, epochs)
            narrow = copy_of(self.wide)
            take_widths(narrow, read_weights(self._folder, None), self._folder)
            yield narrow

    def compare(
        self, split: str, scores: Sequence[Mapping[str, Any]], narrow: nn.Module, shown: Sequence[str] = ()
    ) -> None:
        """Show the wide and the narrow model's `scores` with their costs, and keep them in `slim.json`."""

        def work() -> None:
            with self._studying():
                costs = comparison.costs([self.wide, narrow], *self._examples.first(self.wide))
            names = shown or [n for n, v in scores[0].items() if isinstance(v, float) and "/" not in n]
            before, after = ({n: own[n] for n in names} | cost for own, cost in zip(scores, costs, strict=True))
            self._say(f"\n{text_table([split, 'before', 'after', 'change'], comparison_rows(before, after))}")
            found = {"split": split, "before": before, "after": after, "widths": comparison.widths(self.wide, narrow)}
            content = to_json(found, indent=2).encode() + b"\n"
            inventory_of(self._folder).write_result(self._folder / "slim.json", content)
            LiveReport(self._folder, RunLogger(None)).write()

        self._world.on_main(work)

    def _begin(self, stack: ExitStack, also_writes: Sequence[str]) -> bool:
        """Refuse what cannot work before anything is written, then claim the folder. Gives whether the cut is to do."""
        folder, record = self._folder, read_metadata(self._folder)
        if record and "slim" not in record["info"]:
            raise SettingError(f"{folder} is another run. Name a new folder for the slimmed one.")
        require_room_for_run(folder, also_writes)
        require_room_for_run(self._sparse)
        if not is_run(folder):
            refuse_to_overwrite(folder, filter(Path.exists, [folder / WIDE, self._cut_file, self._sparse]))
        has_lost_record = record is None and CheckpointStore(folder).newest() is not None
        if has_lost_record and not (folder / WIDE).exists():
            raise SettingError(f"{folder} is another run. Name a new folder for the slimmed one.")
        is_begun = record is not None and has_begun(folder)
        if record and is_begun:
            self._plan.require_same(record["info"]["slim"], folder)
        if is_begun or has_lost_record:
            self._require_same_weights()
        if not (is_begun and self._cut_file.exists()):
            self._structure(self.wide)
        stack.callback(Lock(folder, also_writes=also_writes, around_fit=True).release)
        make_folder(folder / "slimming")
        if not is_begun:
            require_still_ours(self._cut_file)
            self._cut_file.unlink(missing_ok=True)
            CheckpointStore(self._sparse).remove_all()
            (self._sparse / "run.json").unlink(missing_ok=True)
            tensorfile.write(folder / WIDE, weights_of(self.wide))
        if not (record and record["attempts"]):  # from the fine-tuning on, the Trainer keeps it
            RunMetadata(folder).update(status="slimming", settings={}, info=self._options["info"])
        return not self._cut_file.exists()

    def _require_same_weights(self) -> None:
        if _codec.digest(tensorfile.read(self._folder / WIDE)) != _codec.digest(weights_of(self.wide)):
            raise SettingError(f"{self._folder} was slimmed from other weights than these. Name another folder.")

    def _train_sparse(self, val: Any) -> bool:
        if not self._plan.sparse_epochs:
            return False
        if not any(isinstance(layer, _BatchNorm) and layer.affine for layer in self.wide.modules()):
            self._say("The model has no BatchNorm scales to make sparse, so it is cut as it is.")
            return False
        if (read_metadata(self._sparse) or {}).get("status") in ("finished", "stopped"):
            return True
        self._say(f"Phase 1 of 3: training with sparsity for {self._plan.sparse_epochs} epoch(s).")
        feed = feed_for(untouched(self._train), 0, self._world, self._device, training=True)
        sparsity = Sparsity(self._plan.sparsity, shares=[0.5] if feed.batches_per_epoch else [])
        own = {"run_dir": self._sparse, "callbacks": [sparsity], "info": None, "settings": None}
        is_module = isinstance(self._objective, nn.Module)  # a resume that skips this phase would miss what it learnt
        objective = copy.deepcopy(self._objective) if is_module else self._objective
        trainer = self._trainer(copy_of(self.wide), objective, own)
        with rewinding(feed):  # to where such a resume finds it
            trainer.fit(untouched(self._train), val, epochs=self._plan.sparse_epochs, **self._fit)
        return True

    def _cut(self, *, is_sparse: bool) -> None:
        self._say("Phase 2 of 3: choosing the channels to remove, and refitting the layers that read them.")
        model = copy_of(self.wide)
        if is_sparse:
            load_weights(model, read_weights("last", self._sparse), self._sparse)
        structure = self._structure(model)
        with self._studying():
            harms = channel_importance.harms(model, structure, self._examples.backward_passes)
            places = structure.places(pruning.choose(structure, harms, self._plan))
            narrow = pruning.narrowed(model, places)
            refitting.refit(narrow, model, places, self._examples.calls)
            lesson = Lesson.of(self.wide, structure, places, self._examples.calls[0])
        self._examples.calls = []
        cut = {"weights": weights_of(narrow), "lesson": lesson._asdict(), "inner": structure.inner}
        tensorfile.write(self._cut_file, cut)

    def _tidy(self) -> None:
        """Once the cut is made, only the sparse run's logs are of use."""
        CheckpointStore(self._sparse).remove_all()

    def _fine_tune(self, val: Any, epochs: int) -> None:
        self._say(f"Phase 3 of 3: fine-tuning for {epochs} epoch(s).")
        cut, narrow, objective = tensorfile.read(self._cut_file), copy_of(self.wide), self._objective
        take_widths(narrow, cut["weights"], self._cut_file)
        if self._plan.distil:
            objective = Distilling(objective, self.wide, Lesson(**cut["lesson"]), self._plan.distil)
        self._trainer(narrow, objective, {"run_dir": self._folder}).fit(self._train, val, epochs=epochs, **self._fit)

    def _trainer(self, model: nn.Module, objective: Any, own: Mapping[str, Any]) -> Trainer:
        options = {**self._options, **own}
        options["callbacks"] = [*options.get("callbacks", ()), *[_FreezeStatistics()] * self._plan.freeze_statistics]
        return Trainer(model.requires_grad_(), self._optimizer, objective=objective, **options)

    def _structure(self, model: nn.Module) -> Structure:
        with self._studying():
            call = self._examples.first(model)[0].or_fewer(2, model)[0]
            return pruning.workable_structure(model, call, self._plan, self._examples.first)

    @contextmanager
    def _studying(self) -> Iterator[None]:
        with (
            _seeding.preserved(self._device),
            determinism.kernels(deterministic=self._options.get("deterministic", True)),
        ):
            yield


class _FreezeStatistics(Callback):
    def on_batch(self, trainer: Loop) -> None:
        for layer in trainer.model.modules():
            if isinstance(layer, _BatchNorm):
                layer.training = False
