"""Evaluating a sharded model one block at a time, although the ranks may run other blocks, or fewer batches.

Gathering a block takes every rank. So the ranks go in rounds: each says which block it needs next, all of them gather
every block that was asked for, and each keeps only its own. A rank that is done goes on serving until all are.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from treadle._distributed.world import World, calling_before_collectives


class BlockGatherer:
    """Gathers the blocks during one evaluation.

    Args:
        blocks: The modules that `fully_shard` was applied to, without the root.
        world: All the ranks.
    """

    def __init__(self, blocks: Sequence[Any], world: World) -> None:
        self._blocks = blocks
        self._world = world
        self._held: int | None = None
        """The index of the block that this rank has gathered for itself."""

    @contextmanager
    def gathering_on_demand(self) -> Iterator[None]:
        """Gather a block when it, or a layer within it, is called. Every rank must enter this."""
        with ExitStack() as stack:
            stack.callback(self._release)
            for index, block in enumerate(self._blocks):
                hook = partial(self._before_layer, index)
                for layer in block.modules():
                    if layer is block or any(True for _ in layer.parameters()):
                        stack.enter_context(layer.register_forward_pre_hook(hook, prepend=True))  # ahead of FSDP's
                stack.enter_context(block.register_forward_hook(self._after_block))
            # A rank that waited in another collective, as at the end of a stream, would leave the others without it.
            stack.enter_context(calling_before_collectives(self._serve_others))
            yield
            self._serve_others()

    @torch.compiler.disable
    def _before_layer(self, index: int, *hook_args: object) -> None:
        if self._held != index:
            self._run_round(index)

    @torch.compiler.disable
    def _after_block(self, *hook_args: object) -> None:
        self._release()

    def _serve_others(self) -> None:
        while self._run_round(None):
            pass

    def _run_round(self, needed: int | None) -> bool:
        """Return whether any rank needed a block."""
        self._release()  # FSDP skips the gather of a block that it holds, and the other ranks would wait for it
        with calling_before_collectives(None):
            is_needed = self._world.maximum(*(index == needed for index in range(len(self._blocks))))
        for index, block in enumerate(self._blocks):
            if is_needed[index]:
                with torch.inference_mode(False), torch.no_grad():  # FSDP reuses these tensors in training
                    block.unshard()
                if index != needed:
                    block.reshard()
        self._held = needed
        return any(is_needed)

    def _release(self) -> None:
        if self._held is not None:
            self._blocks[self._held].reshard()
            self._held = None
