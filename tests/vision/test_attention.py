"""The transformer's attention on a CPU."""

import pytest
import torch
from timm.models.vision_transformer import Block

from treadle._vision.attention import run_block


@pytest.mark.parametrize("num_tokens", [9, 1200])
@pytest.mark.parametrize("qk_norm", [False, True])
def test_a_block_gives_timms_outputs_and_gradients(num_tokens, qk_norm):
    torch.manual_seed(0)
    block = Block(24, 3, qkv_bias=True, qk_norm=qk_norm)
    tokens = torch.randn(2, num_tokens, 24, requires_grad=True)
    results = []
    for output in (run_block(block, tokens), block(tokens)):
        results.append((output, *torch.autograd.grad(output.square().sum(), tokens)))
    torch.testing.assert_close(*results)
