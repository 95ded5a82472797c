"""Telling how many tokens a batch holds, from its shape alone. Reading its values could make a GPU wait."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from treadle import _nest

_ID_DTYPES = {torch.int64, torch.int32, torch.int16, torch.uint32, torch.uint16, torch.uint8}


def num_tokens(data: object, *, has_embedding: bool) -> int:
    """Return the number of token ids in a batch, padding included, or 0 if it holds none.

    They are its `input_ids`. For a model with an embedding they are otherwise its first tensor, if that has integers
    of shape (batch, length).
    """
    while isinstance(data, (list, tuple)) and data:
        data = data[0]
    if isinstance(data, Tensor):
        return data.numel() if has_embedding and data.dtype in _ID_DTYPES and data.ndim == 2 else 0
    token_ids = data.get("input_ids") if isinstance(data, Mapping) else getattr(data, "input_ids", None)
    if isinstance(token_ids, Tensor):
        return token_ids.numel()
    children = _nest.children_of(data)
    return num_tokens(children[0], has_embedding=has_embedding) if children else 0


def contains_embedding(model: nn.Module) -> bool:
    return any(isinstance(module, (nn.Embedding, nn.EmbeddingBag)) for module in model.modules())
