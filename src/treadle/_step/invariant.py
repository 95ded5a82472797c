"""`invariant=True`: gradient accumulation that gives the same bits on any number of processes.

The batch is cut into micro-batches first, and the processes take whole ones. Each is seeded by its place in the batch,
and starts from the same weights and buffers. Their gradients are added in a fixed order, and divided once.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._data.batch import MicroBatch
from treadle._distributed.fixed_order import Subtree, TreeSum, all_reduce_in_fixed_order
from treadle._distributed.world import World
from treadle._step.gradient_accumulation import GradientAccumulator, backward_weighted
from treadle._step.invariant_buffers import StepBuffers
from treadle._step.model_calls import restoring_attributes
from treadle._step.result import ForwardOutput
from treadle.errors import SettingError

_Flats = dict[torch.dtype, Tensor]
"""One summand: by dtype, the gradients and then the changes of the running statistics, laid end to end."""

_COMPARE_EVERY_BATCHES = 20
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_PARAMETERS_MUST_STAY = (
    "With invariant=True a forward pass must not write to a parameter, as Embedding(max_norm=...) and an "
    "initialisation from the first batch do. Do that before fit, or in a callback's on_step."
)


class _Share(NamedTuple):
    """What one process tells the others of its micro-batches."""

    subtrees: list[Subtree]
    weights: list[float]
    samples: int
    has_gradient: list[bool]
    """For each trained parameter."""
    parameter_norms: str | None
    """Now and then, by which the processes see that they still hold the same model."""


class InvariantAccumulator(GradientAccumulator):
    """Runs the forward and backward passes of one batch, and leaves the same gradients and buffers on every process."""

    _num_batches = 0

    def has_no_samples(self, micro_batches: list[MicroBatch]) -> bool:
        """A process cannot tell: it may just have been left without a micro-batch."""
        return False

    def accumulate(
        self, micro_batches: list[MicroBatch], seed_key: _seeding.Key
    ) -> Iterator[tuple[MicroBatch, ForwardOutput]]:
        micro_batches = [micro_batch for micro_batch in micro_batches if micro_batch.samples]
        params = [param for param in self._parameters if param.requires_grad]
        buffers = StepBuffers(self._objective)
        layout = _Layout(params, buffers.statistics, self._world, self._device)
        tree: TreeSum[_Flats] = TreeSum(_add_flats)
        weights: list[float] = []
        has_gradient = [False] * len(params)
        term_totals = None if micro_batches else self._term_totals(None, [], seed_key)
        self._scale_loss(torch.zeros((), device=self._device))  # fp16's scale is made at its first use

        for index, micro_batch in enumerate(micro_batches):
            forward_output = self._forward(self._objective, micro_batch, seed_key, is_split=True)
            if index == 0:
                term_totals = self._term_totals(forward_output, micro_batches[1:], seed_key)
            factors, weight = self._weigh(forward_output, term_totals)
            backward_weighted(forward_output.terms, factors, self._scale_loss)
            weights.append(weight)
            has_gradient = [had or param.grad is not None for had, param in zip(has_gradient, params, strict=True)]
            changes = buffers.take_changes(micro_batch)
            tree.push(Subtree(micro_batch.place, 1), layout.take_gradients(weight, changes))
            yield micro_batch, forward_output

        subtrees = [subtree for subtree, _ in tree.partial_sums]
        samples = sum(micro_batch.samples for micro_batch in micro_batches)
        is_check_due = self._world.size > 1 and self._num_batches % _COMPARE_EVERY_BATCHES == 0
        self._num_batches += 1
        norms = self._parameter_norms() if is_check_due else None
        shares = self._world.gather(_Share(subtrees, weights, samples, has_gradient, norms))
        if len({share.parameter_norms for share in shares}) > 1:
            raise SettingError(f"The processes no longer hold the same weights. {_PARAMETERS_MUST_STAY}")
        if any(share.subtrees for share in shares):
            is_mean = not self._objective.is_sum and term_totals is None
            self._finish(layout, tree, shares, buffers, is_mean=is_mean)

    def refuse_hidden_state(self, micro_batches: list[MicroBatch], seed_key: _seeding.Key) -> None:
        """Raise if a forward pass changes a parameter, or gives two losses. A process makes only some of the passes."""
        losses = []
        norms = self._parameter_norms()
        if micro_batches[0].samples:
            with restoring_attributes(self._objective):
                for _ in range(2):
                    terms = self._forward_without_trace(micro_batches[0], seed_key).terms
                    losses.append(repr([term.item() for term in terms.values()]))
                    del terms  # with its graph
        renormalises = any(
            getattr(module, "max_norm", None) and isinstance(module, _EMBEDDINGS)
            for module in self._objective.modules()
        )
        has_changed, has_two_losses = self._world.maximum(
            renormalises or self._parameter_norms() != norms, len(set(losses)) > 1
        )
        if has_changed:
            raise SettingError(_PARAMETERS_MUST_STAY)
        if has_two_losses:
            raise SettingError(
                "invariant=True needs a loss that does not depend on earlier forward passes, and the same batch gave "
                "two losses. Take a counter from trainer.step, draw from torch's own generator, and keep any other "
                "running value in a buffer."
            )

    def _forward_without_trace(self, micro_batch: MicroBatch, seed_key: _seeding.Key) -> ForwardOutput:
        """Gradients stay on, since an objective may need them, as for a gradient penalty."""
        copied = micro_batch._replace(data=_nest.map_tensors(Tensor.clone, micro_batch.data))
        with self._objective.no_grad_restoring_buffers(), torch.enable_grad():
            return self._forward(self._objective, copied, seed_key, is_split=True)

    def _parameter_norms(self) -> str:
        norms = torch._foreach_norm([param.detach() for param in self._parameters])
        return repr(torch.stack([norm.to(self._device, torch.float32) for norm in norms]).tolist())

    def _term_totals(
        self, first_output: ForwardOutput | None, remaining: list[MicroBatch], seed_key: _seeding.Key
    ) -> dict[str, float] | None:
        """Return each term's weight in the whole batch, if each has its own. Every rank must call this."""
        if not self._world.maximum(bool(first_output and first_output.has_per_term_weights))[0]:
            return None
        local_weights = [_weights_on_host(first_output)] if first_output else []
        with restoring_attributes(self._objective):
            local_weights += [_weights_on_host(self._forward_without_trace(later, seed_key)) for later in remaining]
        all_weights = [weights for rank_weights in self._world.gather(local_weights) for weights in rank_weights]
        names = {name for weights in all_weights for name in weights}
        return {name: math.fsum(weights.get(name, 0) for weights in all_weights) for name in names}

    def _weigh(
        self, forward_output: ForwardOutput, term_totals: Mapping[str, float] | None
    ) -> tuple[dict[str, float], float]:
        """Return the factor on each loss term, and the weight of the micro-batch's gradient in the sum.

        The weight is applied to the gradient and not to the loss, where thousands of tokens would overflow fp16.
        """
        if forward_output.has_per_term_weights != (term_totals is not None):
            raise SettingError("The objective gave a dict of weights for some micro-batches only. Always give one.")
        weights = _weights_on_host(forward_output)
        if term_totals is not None:
            return {name: weight / (term_totals[name] or 1) for name, weight in weights.items()}, 1.0
        weight = next(iter(weights.values()))
        return dict.fromkeys(weights, float(weight > 0)), 1.0 if self._objective.is_sum else weight

    def _finish(
        self, layout: "_Layout", tree: TreeSum[_Flats], shares: list[_Share], buffers: StepBuffers, *, is_mean: bool
    ) -> None:
        """Add up all the processes' partial sums, divide once, and hand the result to the parameters and buffers."""
        subtrees_by_rank = [share.subtrees for share in shares]
        totals = {}
        for dtype, length in layout.padded_lengths.items():
            partial_sums = [flats.pop(dtype) for _, flats in tree.partial_sums]
            totals[dtype] = all_reduce_in_fixed_order(
                self._world, partial_sums, subtrees_by_rank, length, dtype, self._device
            )
        total_weight = math.fsum(weight for share in shares for weight in share.weights) if is_mean else 1.0
        has_gradient = [any(flags) for flags in zip(*(share.has_gradient for share in shares), strict=True)]
        summed_changes = layout.give_gradients(totals, total_weight or 1.0, has_gradient)
        buffers.finish(summed_changes, sum(share.samples for share in shares), self._world)


class _Layout:
    """Where each gradient and each running statistic lies in a summand. Sums are in float32, or in a wider type."""

    def __init__(self, params: list[Tensor], statistics: list[Tensor], world: World, device: torch.device) -> None:
        self._params = params
        self._statistics = statistics
        self._device = device
        self._lengths: dict[torch.dtype, int] = {}
        for param in params:
            self._count(param)
        self._gradient_lengths = dict(self._lengths)
        for statistic in statistics:
            self._count(statistic)
        self.padded_lengths = {dtype: length + -length % world.size for dtype, length in self._lengths.items()}

    def take_gradients(self, weight: float, changes: list[Tensor]) -> _Flats:
        """Return the parameters' gradients times `weight`, followed by `changes`, and clear the gradients."""
        pieces: dict[torch.dtype, list[Tensor]] = {dtype: [] for dtype in self._lengths}
        for param in self._params:
            gradient = torch.zeros_like(param) if param.grad is None else param.grad
            if gradient.is_sparse or gradient.is_complex():
                raise SettingError("invariant=True needs dense, real gradients. Give an Embedding sparse=False.")
            pieces[_sum_dtype(param)].append(gradient.reshape(-1).to(self._device))
            param.grad = None
        for change in changes:
            pieces[change.dtype].append(change.reshape(-1))
        flats = {}
        for dtype, length in self._lengths.items():
            padding = torch.zeros(self.padded_lengths[dtype] - length, dtype=dtype, device=self._device)
            flats[dtype] = torch.cat([*pieces[dtype], padding]).to(dtype)
            flats[dtype][: self._gradient_lengths.get(dtype, 0)].mul_(weight)
        return flats

    def give_gradients(self, totals: _Flats, total_weight: float, has_gradient: list[bool]) -> list[Tensor]:
        """Set the parameters' gradients to their totals divided by `total_weight`. Return the statistics' totals."""
        for dtype, length in self._gradient_lengths.items():
            totals[dtype][:length].div_(total_weight)
        starts = dict.fromkeys(totals, 0)

        def next_total(tensor: Tensor) -> Tensor:
            dtype = _sum_dtype(tensor)
            start = starts[dtype]
            starts[dtype] += tensor.numel()
            return totals[dtype][start : starts[dtype]].view(tensor.shape)

        for param, is_used in zip(self._params, has_gradient, strict=True):
            gradient = next_total(param)
            is_like_param = gradient.dtype == param.dtype and gradient.device == param.device
            if not is_like_param or gradient.stride() != param.stride():  # as of channels_last
                gradient = torch.empty_like(param, requires_grad=False).copy_(gradient)
            param.grad = gradient if is_used else None
        return [next_total(statistic) for statistic in self._statistics]

    def _count(self, tensor: Tensor) -> None:
        dtype = _sum_dtype(tensor)
        self._lengths[dtype] = self._lengths.get(dtype, 0) + tensor.numel()


def _sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _add_flats(left: _Flats, right: _Flats) -> _Flats:
    return {dtype: flat.add_(right[dtype]) for dtype, flat in left.items()}


def _weights_on_host(forward_output: ForwardOutput) -> dict[str, float]:
    """Return each term's weight. One that is a tensor on a GPU costs a wait."""
    return {name: float(forward_output.weights[name]) for name in forward_output.terms}
