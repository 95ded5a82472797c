"""The whole batch's gradient, from its micro-batches on every process."""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import add

import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._data.batch import MicroBatch
from treadle._distributed.world import Sharing
from treadle._step import fast_paths
from treadle._step.model_calls import keeping_attributes
from treadle._step.objective import ForwardOutput, Weight
from treadle._step.strategy import Strategy
from treadle.errors import SettingError


class GradientAccumulator:
    def __init__(self, strategy: Strategy, parameters: list[Tensor], scale: Callable[[Tensor], Tensor]) -> None:
        self._strategy, self._parameters, self._scale = strategy, parameters, scale
        self._objective, self._world, self._device = strategy.objective, strategy.world, strategy.objective.device

    def accumulate(self, parts: list[MicroBatch], key: _seeding.Key) -> Iterator[tuple[MicroBatch, ForwardOutput]]:
        """Run each micro-batch forward and backward, each term counting by its share of the whole batch's weight."""
        module, size = self._strategy.module(), self._world.size  # the processes' gradients are averaged
        seen: Weight = 0
        totals: dict[str, Tensor] = {}
        for number, part in enumerate(parts):
            with self._strategy.syncing(number == len(parts) - 1):
                outcome = self._forward(module, part, key, is_cut=len(parts) > 1)
                terms, weights = outcome.terms, outcome.weights
                self._strategy.check_graph(terms.values())
                if (len(parts) == 1 and size == 1) or self._objective.is_sum:
                    shares = {name: (weights[name] > 0) * size for name in terms}
                elif totals or (number == 0 and self._world.maximum(outcome.weights_differ)[0]):
                    totals = totals or self._weigh_ahead(outcome, parts[1:], key)
                    shares = {name: _ratio(weights[name] * size, totals[name]) for name in terms}
                elif outcome.weights_differ:
                    raise SettingError(
                        "The objective gave a dict of weights for some micro-batches only. Always give one."
                    )
                else:  # the total is not known yet, so the gradients are kept as the mean of those so far
                    weight = self._scalar(weights[next(iter(terms))])
                    before, seen = seen, seen + self._world.sum(weight)
                    if number:
                        self._rescale(_ratio(before, seen))
                    shares = dict.fromkeys(terms, _ratio(weight * size, seen))
                _backward(self._scale(reduce(add, [_times(terms[name], shares[name]) for name in terms])))
            if self._objective.has_graphs and number < len(parts) - 1:
                self._take_from_the_graph()
            if part.samples:
                yield part, outcome

    def _forward(self, module: nn.Module, part: MicroBatch, key: _seeding.Key, *, is_cut: bool) -> ForwardOutput:
        _seeding.reseed((*key, part.offset), self._device)
        with Sharing(self._world, part.samples, is_cut=is_cut):
            return module(_nest.to_device(part.data, self._device), part.samples)

    def _weigh_ahead(self, first: ForwardOutput, rest: list[MicroBatch], key: _seeding.Key) -> dict[str, Tensor]:
        """Each term's weight in the whole batch. Terms share one backward pass, so it cannot be applied afterwards."""
        weights = [first.weights]
        if rest:
            # On copies, since an objective may change its batch in place.
            with keeping_attributes(self._objective), self._objective.leaving_no_trace():
                copies = (part._replace(data=_nest.map_tensors(Tensor.clone, part.data)) for part in rest)
                weights += [self._forward(self._objective, part, key, is_cut=True).weights for part in copies]
        own = {name for each in weights for name in each}
        names = sorted(set().union(*self._world.gather(own)))  # a term may turn up on some processes only
        local = [sum(self._scalar(each.get(name, 0)) for each in weights) for name in names]
        return dict(zip(names, self._world.sum(torch.stack([self._scalar(total) for total in local])), strict=True))

    def _take_from_the_graph(self) -> None:
        """A first gradient lies in the CUDA graph's own memory, where the next micro-batch would write over it."""
        for parameter in self._objective.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def _rescale(self, factor: Tensor) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    def _scalar(self, weight: Weight) -> Tensor:
        dtype = torch.float32 if self._device.type == "mps" else torch.float64
        return (
            weight.to(dtype) if isinstance(weight, Tensor) else torch.full((), weight, dtype=dtype, device=self._device)
        )


def _backward(loss: Tensor) -> None:
    try:
        fast_paths.backward(loss)
    except RuntimeError as error:
        if "a second time" in str(error):
            error.add_note("Treadle runs the backward pass, so the objective must not call backward() itself.")
        elif "does not require grad" in str(error):
            error.add_note("The objective must return a tensor, not its item(), and a layer must be unfrozen.")
        raise


def _ratio(part: Weight, whole: Tensor) -> Tensor:
    return part / whole.where(whole > 0, 1)


def _times(term: Tensor, share: Weight) -> Tensor:
    return term if not isinstance(share, Tensor) and share == 1 else term * share
