"""A hash of a model's weights, by which a stored calibration or threshold is known to be that model's."""

import hashlib

import torch
from torch import Tensor, nn

from treadle._checkpoint.weights import unwrap_model


def weights_digest(model: nn.Module) -> str:
    """Return the SHA-256 of the model's tensors. Every process must call it."""
    digest = hashlib.sha256()
    for value in unwrap_model(model).state_dict().values():
        if isinstance(value, Tensor):
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value  # FSDP shards it
            digest.update(whole.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
