"""The forward pass: the model and its loss in one module, which DDP, FSDP and `torch.compile` wrap."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._step import mixed_precision
from treadle._step.empty_terms import guard_empty_terms
from treadle._step.loss_weights import LossWeighting
from treadle._step.meta_init import has_meta_tensors
from treadle._step.result import ForwardOutput, Result, validate_result, validate_val_result
from treadle._step.train_eval_modes import set_modes
from treadle._step.writable import is_writable
from treadle.errors import DataError, SettingError


class Objective(nn.Module):
    """Computes the loss of a batch. It also holds the trained parameters that lie outside the model.

    The names of its children (`model`, `function`, `others` and `outside`) are keys in checkpoints.

    Args:
        model: The model, without any wrapper.
        user_model: The model as the user passed it, which `torch.compile` may have wrapped.
        loss: A function of (output, target), for batches of (input, target).
        objective: A function of (model, batch), in place of `loss`.
        precision: "fp32", "tf32", "bf16" or "fp16".
        device: Where to move the model.
    """

    def __init__(
        self,
        model: nn.Module,
        user_model: nn.Module,
        loss: Callable | None,
        objective: Callable | None,
        precision: str,
        device: torch.device,
    ) -> None:
        super().__init__()
        if loss is not None and objective is not None:
            raise SettingError("Give the Trainer loss= or objective=, not both.")
        mixed_precision.check_precision(precision)
        self.model = model
        is_compiled_by_user = hasattr(user_model, "_orig_mod")
        # In a list, so that it is not registered as a second child.
        self._callable_model = [user_model if is_compiled_by_user else model]
        self.function: Any = loss if objective is None else objective
        """The user's loss or objective. If it is a module, it may have weights of its own."""
        self._val_function: list[Callable] = []  # in a list for the same reason
        self.is_trial = False
        """Whether the running forward pass is no part of a training step."""
        self._loss_weighting = None if loss is None else LossWeighting(loss)
        self.takes_batches = objective is not None
        """Whether `function` is an objective, of the model and a batch."""
        self.is_sum = self._loss_weighting is not None and self._loss_weighting.is_sum
        """Whether the loss is a sum over the batch, not a mean."""
        self.precision = precision
        self.device = device
        self._compiled_call: Callable[[Any], Any] | None = None
        self.uses_cuda_graphs = False
        self.others = nn.Module()
        """External parameters: those that an optimizer trains outside `model` and `function`, such as a temperature."""
        self.outside = nn.ModuleList()
        """The layers that the external parameters belong to."""
        self.caches_casts = True
        """Whether autocast may keep each weight in half precision until the forward pass ends."""
        if not has_meta_tensors(self):  # those get their place one layer at a time
            self.to(device)

    # The forward pass

    def forward(self, batch: Any, num_samples: int) -> ForwardOutput:
        """Run the model and the loss on one micro-batch, and return the loss's terms with their weights."""
        if self.function is None:
            raise SettingError("The Trainer needs loss= or objective= to train or evaluate.")
        per_sample = None
        try:
            with self.autocast():
                if self._compiled_call and torch.is_grad_enabled():
                    result = self._compiled_call(batch)
                else:
                    result = self.call_model_and_loss(batch)
                if self._loss_weighting:
                    per_sample = self._loss_weighting.per_sample(result.output, result.target, num_samples)
        except ValueError as error:
            if "Expected more than 1 value per channel when training" not in str(error):
                raise
            raise DataError(
                "BatchNorm cannot train on a single sample, which is all that this batch, micro-batch or process "
                "was left with. Pass drop_last=True to the training DataLoader, or choose another batch size."
            ) from error

        if per_sample is None:
            return self.to_forward_output(result, num_samples)
        if type(result.weight) is int and result.weight and not result.loss.ndim:
            # The usual case of a torch loss, which needs no validation. A lone term has the empty name.
            return ForwardOutput(
                terms={"": result.loss},
                logs={},
                weights={"": result.weight},
                has_per_term_weights=False,
                output=result.output.detach(),
                target=result.target,
                per_sample=per_sample,
            )
        return self.to_forward_output(result, num_samples)._replace(per_sample=per_sample)

    @property
    def val_function(self) -> Callable | None:
        """The user's `val_objective`."""
        return self._val_function[0] if self._val_function else None

    def set_val_function(self, function: Callable) -> None:
        """Have `score` call `function(model, batch)` in place of the training objective."""
        self._val_function = [function.to(self.device) if isinstance(function, nn.Module) else function]

    def score(self, batch: Any, num_samples: int) -> ForwardOutput:
        """Run one micro-batch of a validation or an evaluation. Its output may have no loss terms."""
        if self.val_function is None:
            return self(batch, num_samples)
        with self.autocast():
            return validate_val_result(self.val_function(self.callable_model, batch), num_samples)

    def call_model_and_loss(self, batch: Any) -> Any:
        """Return what the user's objective returns, or a `Result` of the user's loss. This is what gets compiled."""
        if self._loss_weighting is None:
            return self.function(self.callable_model, batch)
        if not isinstance(batch, (tuple, list)) or len(batch) != 2:
            actual = f"{type(batch).__name__} of {len(batch)}" if hasattr(batch, "__len__") else type(batch).__name__
            raise SettingError(f"loss= needs (input, target) batches, not a {actual}. For others, pass objective=.")
        output = self.callable_model(batch[0])
        target = batch[1]
        loss = self._loss_weighting.call(output, target)
        return Result(loss, output, target, self._loss_weighting.weight(output, target))

    def to_forward_output(self, result: object, num_samples: int) -> ForwardOutput:
        """Validate what the user's function returned, and prepare its terms for the backward pass."""
        forward_output = validate_result(result, num_samples)
        if torch.is_grad_enabled():
            guard_empty_terms(forward_output.terms, forward_output.weights, self)
        return forward_output

    def autocast(self, *, cache: bool = True) -> AbstractContextManager:
        """Return the mixed precision context for a forward pass."""
        return mixed_precision.autocast(self.precision, self.device, cache=cache and self.caches_casts)

    # torch.compile and CUDA graphs

    def compile_for_training(self, *, graphs: bool) -> None:
        """Compile the model and the loss together, with CUDA graphs if `graphs` is set and the device is a GPU.

        Each shape of batch gets its own program. Torch's default swaps in a general one when it meets a second shape,
        and then a step's bits would depend on which batches this process had seen before.
        """
        self.uses_cuda_graphs = graphs and self.device.type == "cuda"
        mode = "reduce-overhead" if self.uses_cuda_graphs else None
        compiled = torch.compile(self.call_model_and_loss, dynamic=False, mode=mode)
        compiled = torch._dynamo.config.patch(recompile_limit=64)(compiled)

        def replay_cuda_graph(batch: Any) -> Any:
            torch.compiler.cudagraph_mark_step_begin()
            # A CUDA graph overwrites its last results, which the logs and the metrics still need.
            return _nest.map_tensors(Tensor.clone, compiled(batch))

        self._compiled_call = replay_cuda_graph if self.uses_cuda_graphs else compiled

    @property
    def is_compiled(self) -> bool:
        """Whether Treadle or the user has compiled the model."""
        return bool(self._compiled_call or self.callable_model is not self.model or self.model._compiled_call_impl)

    @property
    def callable_model(self) -> nn.Module:
        """The model, compiled if the user compiled it."""
        return self._callable_model[0]

    # External parameters

    @property
    def num_external_parameters(self) -> int:
        """The number of external parameters."""
        return len(self.others._parameters)

    def add_external_parameter(self, param: Tensor) -> None:
        """Register an external parameter, under the next number as its name."""
        name = str(self.num_external_parameters)
        self.others._parameters[name] = cast(nn.Parameter, param)  # it may be a plain tensor

    def drop_external_parameters(self, is_wanted: Callable[[str, Tensor | None], bool]) -> None:
        """Drop the latest external parameters, with their layers, when a run goes back to before they were added.

        It stops at the first for which `is_wanted(name, parameter)` is true.
        """
        params = self.others._parameters
        while params:
            last_name = str(len(params) - 1)
            if is_wanted(f"others.{last_name}", params[last_name]):
                break
            params.popitem()
        remaining = set(self.others.parameters())
        self.outside = nn.ModuleList(layer for layer in self.outside if not remaining.isdisjoint(layer.parameters()))

    def register_external_layers(self, modules: Iterable[nn.Module]) -> None:
        """Register those of the modules that hold external parameters.

        They then follow the model into evaluation mode, and their buffers are broadcast with the model's.
        """
        for module in modules:
            registered = set(self.modules())
            if not registered.isdisjoint(module.modules()):
                self.register_external_layers(child for child in module.children() if child not in registered)
            elif not set(self.others.parameters()).isdisjoint(module.parameters()):
                self.outside.append(module)

    # Forward passes that must not train

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run in evaluation mode, without gradients."""
        with self.in_evaluation_mode(), torch.no_grad(), self.as_trial():
            yield

    @contextmanager
    def as_trial(self) -> Iterator[None]:
        """Mark the forward passes within as no part of a training step, so that `trainer.log` ignores them."""
        was_trial = self.is_trial
        self.is_trial = True
        try:
            yield
        finally:
            self.is_trial = was_trial

    @contextmanager
    def in_evaluation_mode(self) -> Iterator[dict[nn.Module, bool]]:
        """Run in evaluation mode, then restore each module's own mode: a frozen BatchNorm must stay frozen.

        It yields each module's `training` flag, as it will be restored.
        """
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            yield modes
        finally:
            set_modes(modes)
            for parent, mode in modes.items():
                for child in parent.children():
                    was_added_meanwhile = child not in modes
                    if was_added_meanwhile and child.training != mode:
                        child.train(mode)

    @contextmanager
    def no_grad_restoring_buffers(self) -> Iterator[None]:
        """Run without gradients, then restore the buffers, such as BatchNorm's running statistics."""
        restore_buffers = self.snapshot_buffers()
        try:
            with torch.no_grad(), self.as_trial():
                yield
        finally:
            restore_buffers()

    def snapshot_buffers(self) -> Callable[[], None]:
        """Take a snapshot of the buffers, and return a function that restores it."""
        buffer_dicts = [(module._buffers, module._buffers.copy()) for module in self.modules() if module._buffers]
        buffer_values = [(buffer, buffer.clone()) for buffer in filter(is_writable, self.buffers())]

        def restore_buffers() -> None:
            for live_dict, saved_dict in buffer_dicts:  # a forward pass may replace a buffer
                live_dict.update(saved_dict)
            for buffer, saved in buffer_values:
                if buffer.shape == saved.shape:
                    buffer.data.copy_(saved)  # `data` keeps a graph that is still to be differentiated valid
                else:  # or resize it, as a quantization observer's does
                    buffer.data = saved

        return restore_buffers
