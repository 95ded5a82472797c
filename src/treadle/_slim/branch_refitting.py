"""Refitting a transformer's branch so that the residual stream after it is the wide model's.

The branch so makes up for what earlier ones have lost too. Fitted to its own old output, it would pass that on.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO

import safetensors.torch
import torch
from torch import Tensor, nn

from treadle import _seeding
from treadle._slim.channel_groups import KeptIndices
from treadle._slim.least_squares import MAX_ROWS, fit_ridge
from treadle._slim.transformer_blocks import Branch, TokenWeights


class BranchRefitter:
    """Records targets while the wide model runs, and then fits the branch's two layers while the narrow one does.

    Meanwhile the targets wait in `file`, since those of all branches together take gigabytes.
    """

    def __init__(self, branch: Branch, kept_indices: KeptIndices, token_weights: TokenWeights, file: IO[bytes]) -> None:
        self.branch = branch
        self._file = file
        self._kept_outputs = kept_indices.get((f"{branch.first}.weight", 0))
        self._token_weights = token_weights
        self._num_uses = 0
        self._rows = torch.empty(0)
        self._row_weights = torch.empty(0)
        self._stream = torch.empty(0)
        """Those rows of the branch's input, in the units of its last layer's output."""
        self._targets: dict[str, Tensor] = {}  # by the layer's name
        self._is_recorded = False

    @contextmanager
    def recording(self, wide: nn.Module) -> Iterator[None]:
        def record_stream(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self._num_uses += 1
            self._choose_rows(inputs[0])
            self._stream = self._sampled(inputs[0]) * self.branch.inverse_scales(wide)

        def record_first(_: nn.Module, inputs: object, output: Tensor) -> None:
            target = output.flatten(0, -2)[self._rows]
            self._targets[self.branch.first] = target if self._kept_outputs is None else target[:, self._kept_outputs]

        def record_last(_: nn.Module, inputs: object, output: Tensor) -> None:
            self._targets[self.branch.last] = self._sampled(output) + self._stream
            self._stream = torch.empty(0)
            self._is_recorded = self._num_uses == 1 and len(self._targets) == 2
            if self._is_recorded:
                self._file.write(safetensors.torch.save({name: t.contiguous() for name, t in self._targets.items()}))
            self._targets = {}

        with (
            wide.get_submodule(self.branch.norm).register_forward_pre_hook(record_stream),
            wide.get_submodule(self.branch.first).register_forward_hook(record_first),
            wide.get_submodule(self.branch.last).register_forward_hook(record_last),
        ):
            yield

    @contextmanager
    def fitting(self, narrow: nn.Module) -> Iterator[None]:
        def record_stream(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self._file.seek(0)
            stored = safetensors.torch.load(self._file.read())
            self._targets = {name: target.to(inputs[0].device) for name, target in stored.items()}
            self._targets[self.branch.last] -= self._sampled(inputs[0]) * self.branch.inverse_scales(narrow)

        def fit(name: str, layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
            fit_ridge(layer, self._sampled(inputs[0]), self._targets.pop(name).float(), self._row_weights)

        with ExitStack() as hooks:
            if self._is_recorded:  # of several uses, one would be fitted at the cost of the others
                hooks.enter_context(narrow.get_submodule(self.branch.norm).register_forward_pre_hook(record_stream))
                for name in (self.branch.first, self.branch.last):
                    hooks.enter_context(narrow.get_submodule(name).register_forward_pre_hook(partial(fit, name)))
            yield

    def _choose_rows(self, stream: Tensor) -> None:
        """Draw tokens by priority sampling (Duffield et al., 2007), which keeps every one that weighs much."""
        num_tokens = stream.shape[-2]
        weights = self._token_weights.of(self.branch, num_tokens).repeat(stream.shape[:-2].numel())
        ranks = torch.from_numpy(_seeding.permutation(len(weights), (0, "refit"))) + 1
        priorities, rows = (weights * len(weights) / ranks).sort(descending=True, stable=True)
        threshold = priorities[MAX_ROWS].item() if len(rows) > MAX_ROWS else 0
        self._rows = rows[:MAX_ROWS].to(stream.device)
        self._row_weights = weights[rows[:MAX_ROWS]].clamp(min=threshold).to(stream.device)

    def _sampled(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(0, -2)[self._rows].float()
