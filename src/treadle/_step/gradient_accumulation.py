"""Gradient accumulation: the whole batch's gradient, from its micro-batches on every process.

A loss term is a mean over something, such as samples or valid pixels. That count is the term's weight. Each
micro-batch's term is multiplied by its fraction of the whole batch's weight, so the accumulated gradient matches that
of one large batch, also when the micro-batches differ in size.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from operator import add

import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._data.batch import MicroBatch
from treadle._distributed.world import ForwardShard
from treadle._step import fast_paths
from treadle._step.model_calls import restoring_attributes
from treadle._step.result import ForwardOutput, Weight
from treadle._step.strategy import Strategy
from treadle.errors import SettingError


class GradientAccumulator:
    """Runs the forward and backward passes of one batch.

    Args:
        strategy: Runs the objective on one process or several.
        parameters: The parameters that the optimizers hold.
        scale_loss: Applies fp16's loss scale before a backward pass.
    """

    def __init__(self, strategy: Strategy, parameters: list[Tensor], scale_loss: Callable[[Tensor], Tensor]) -> None:
        self._strategy = strategy
        self._parameters = parameters
        self._scale_loss = scale_loss
        self._objective = strategy.objective
        self._world = strategy.world
        self._device = strategy.objective.device

    def has_no_samples(self, micro_batches: list[MicroBatch]) -> bool:
        """Return whether the collate function has dropped every sample of the batch, on every process."""
        return micro_batches[0].is_empty

    def refuse_hidden_state(self, micro_batches: list[MicroBatch], seed_key: _seeding.Key) -> None:
        """With `invariant=True`, raise if the objective remembers its earlier calls. Otherwise it may."""

    def accumulate(
        self, micro_batches: list[MicroBatch], seed_key: _seeding.Key
    ) -> Iterable[tuple[MicroBatch, ForwardOutput]]:
        """Run each micro-batch forward and backward. Give those that have samples, each with its forward output."""
        if len(micro_batches) > 1 or self._world.size > 1:
            return self._accumulate_parts(micro_batches, seed_key)
        (micro_batch,) = micro_batches
        forward_output = self._forward(self._objective, micro_batch, seed_key, is_split=False)
        # A term of weight 0, such as one whose labels are all ignored, gets the factor 0.
        factors = {name: (forward_output.weights[name] > 0) * 1 for name in forward_output.terms}
        backward_weighted(forward_output.terms, factors, self._scale_loss)
        return [(micro_batch, forward_output)] if micro_batch.samples else []

    def _accumulate_parts(
        self, micro_batches: list[MicroBatch], seed_key: _seeding.Key
    ) -> Iterator[tuple[MicroBatch, ForwardOutput]]:
        """Do that for a batch that is split, into micro-batches or over processes. Each part needs its weight."""
        module = self._strategy.training_module()
        # DDP and FSDP average the processes' gradients. Each loss is multiplied by their number to make that a sum.
        world_size = self._world.size
        is_split = len(micro_batches) > 1
        weight_so_far: Weight = 0
        total_weights: dict[str, Tensor] = {}

        for index, micro_batch in enumerate(micro_batches):
            is_last = index == len(micro_batches) - 1
            with self._strategy.gradient_sync(enabled=is_last):
                forward_output = self._forward(module, micro_batch, seed_key, is_split=is_split)
                terms = forward_output.terms
                weights = forward_output.weights
                self._strategy.check_graph(terms.values())

                if self._objective.is_sum:
                    # A term of weight 0, such as a dummy micro-batch's, gets the factor 0.
                    factors = {name: (weights[name] > 0) * world_size for name in terms}
                elif total_weights or (index == 0 and self._any_rank_has_per_term_weights(forward_output)):
                    # Each term has a weight of its own, so the whole batch's totals are needed before any backward.
                    if not total_weights:
                        total_weights = self._total_term_weights(forward_output, micro_batches[1:], seed_key)
                    factors = {name: _safe_divide(weights[name] * world_size, total_weights[name]) for name in terms}
                elif forward_output.has_per_term_weights:
                    raise SettingError(
                        "The objective gave a dict of weights for some micro-batches only. Always give one."
                    )
                else:
                    # All terms have one weight, whose total is not known yet. So the gradients are kept as the
                    # weighted mean of the micro-batches so far.
                    weight = self._as_scalar(weights[next(iter(terms))])
                    weight_before = weight_so_far
                    weight_so_far = weight_before + self._world.sum(weight)
                    if index > 0:
                        self._rescale_gradients(_safe_divide(weight_before, weight_so_far))
                    factors = dict.fromkeys(terms, _safe_divide(weight * world_size, weight_so_far))

                backward_weighted(terms, factors, self._scale_loss)
            if self._objective.uses_cuda_graphs and not is_last:
                self._copy_gradients_out_of_cuda_graph()
            if micro_batch.samples:
                yield micro_batch, forward_output

    def _forward(
        self, module: nn.Module, micro_batch: MicroBatch, seed_key: _seeding.Key, *, is_split: bool
    ) -> ForwardOutput:
        _seeding.reseed((*seed_key, micro_batch.offset), self._device)
        with ForwardShard(self._world, micro_batch.samples, has_micro_batches=is_split):
            return module(_nest.to_device(micro_batch.data, self._device), micro_batch.samples)

    def _any_rank_has_per_term_weights(self, forward_output: ForwardOutput) -> bool:
        return bool(self._world.maximum(forward_output.has_per_term_weights)[0])

    def _total_term_weights(
        self, first_output: ForwardOutput, remaining: list[MicroBatch], seed_key: _seeding.Key
    ) -> dict[str, Tensor]:
        """Return each term's weight in the whole batch, by running the remaining micro-batches without gradients.

        The terms share one backward pass, so their different weights cannot be applied to the gradients afterwards.
        """
        micro_batch_weights = [first_output.weights]
        if remaining:
            with restoring_attributes(self._objective), self._objective.no_grad_restoring_buffers():
                for micro_batch in remaining:
                    # A copy, since an objective may change its batch in place.
                    copied = micro_batch._replace(data=_nest.map_tensors(Tensor.clone, micro_batch.data))
                    micro_batch_weights.append(self._forward(self._objective, copied, seed_key, is_split=True).weights)

        local_names = {name for weights in micro_batch_weights for name in weights}
        names = sorted(set().union(*self._world.gather(local_names)))  # a term may turn up on some processes only
        local_totals = []
        for name in names:
            local_total = sum(self._as_scalar(weights.get(name, 0)) for weights in micro_batch_weights)
            local_totals.append(self._as_scalar(local_total))
        totals = self._world.sum(torch.stack(local_totals))
        return dict(zip(names, totals, strict=True))

    def _copy_gradients_out_of_cuda_graph(self) -> None:
        """A first gradient lies in the CUDA graph's own memory, where the next micro-batch would overwrite it."""
        for param in self._objective.parameters():
            if param.grad is not None:
                param.grad = param.grad.clone()

    def _rescale_gradients(self, factor: Tensor) -> None:
        for param in self._parameters:
            if param.grad is not None:
                param.grad.mul_(factor)

    def _as_scalar(self, weight: Weight) -> Tensor:
        """Return the weight as a tensor of the device's widest float type."""
        dtype = torch.float32 if self._device.type == "mps" else torch.float64
        if isinstance(weight, Tensor):
            return weight.to(dtype)
        return torch.full((), weight, dtype=dtype, device=self._device)


def _weighted_sum(terms: Mapping[str, Tensor], factors: Mapping[str, Weight]) -> Tensor:
    """Return the sum of each term times its factor. A plain factor of 1 adds no operation to the graph."""
    weighted_terms = []
    for name, term in terms.items():
        factor = factors[name]
        is_one = not isinstance(factor, Tensor) and factor == 1
        weighted_terms.append(term if is_one else term * factor)
    return reduce(add, weighted_terms)


def backward_weighted(
    terms: Mapping[str, Tensor], factors: Mapping[str, Weight], scale_loss: Callable[[Tensor], Tensor]
) -> None:
    """Run the backward pass of the weighted terms. Add a remedy to the two errors that an objective commonly causes."""
    loss = scale_loss(_weighted_sum(terms, factors))
    try:
        fast_paths.backward(loss)
    except RuntimeError as error:
        if "a second time" in str(error):
            error.add_note("Treadle runs the backward pass, so the objective must not call backward() itself.")
        elif "does not require grad" in str(error):
            error.add_note("The objective must return a tensor, not its item(), and a layer must be unfrozen.")
        raise


def _safe_divide(weight: Weight, total: Tensor) -> Tensor:
    """Return `weight / total`, or the weight itself (which is 0) if the total is 0."""
    return weight / total.where(total > 0, 1)
