"""A pretrained vision transformer as a backbone, for images of any size, shape and number of bands."""

import copy
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from treadle._latency import is_measuring
from treadle._vision.attention import run_block
from treadle._vision.feature_cache import FeatureCache
from treadle._vision.networks import timm_model
from treadle.errors import SettingError

_MAX_BAND_GROUPS = 4
_BICUBIC_SHARPNESS = -0.5


class TransformerBackbone(nn.Module):
    """From normalised images (N, bands, H, W) to the tokens of some blocks, pooled or as a map.

    The transformer sees three bands at a time. More bands pass through it in groups, whose features are joined, so no
    pretrained weight has to change. Its attribute `channels` is the number of features.

    Args:
        name: One of timm's plain vision transformers, as `is_transformer` tells.
        bands: How many the images have.
        pretrained: Whether to load the published weights.
        quarters: The features come from the block that ends each of this many last quarters of the transformer.
        stride: For a map (N, channels, H / stride, W / stride). With `None` the result is (N, channels): the first
            token, and the mean of the patches' tokens.
    """

    band_mixer: Tensor | None

    def __init__(
        self, name: str, bands: int, *, pretrained: bool, quarters: int = 1, stride: int | None = None
    ) -> None:
        super().__init__()
        self.model: Any = timm_model(name, None, pretrained=pretrained, num_classes=0)
        if type(self.model).__name__ != "VisionTransformer":
            raise SettingError(f"model={name} is no plain vision transformer. Choose another, such as the default.")
        self.model.attn_pool = None
        depth = len(self.model.blocks)
        self._tapped_blocks = {math.ceil(depth * (4 - quarter) / 4) - 1 for quarter in range(min(quarters, 4))}
        self._stride = stride
        self._num_groups = min(math.ceil(bands / 3), _MAX_BAND_GROUPS)
        self.register_buffer("band_mixer", _band_mixer(bands, self._num_groups), persistent=False)
        self.channels: int = self.model.embed_dim * len(self._tapped_blocks) * self._num_groups * (1 if stride else 2)
        self._cached_part: _CachedPart | None = None

    def forward(self, images: Tensor) -> Tensor:
        """Return the features.

        Args:
            images: Normalised, of shape (N, bands, H, W).
        """
        if self._cached_part is None or is_measuring.get():
            state = self._through_blocks([self._embed(images)], 0, len(self.model.blocks))
        else:
            state = self._cached_part.state_for(images, self)
            state = self._through_blocks(state, self._cached_part.num_blocks, len(self.model.blocks))
        features = torch.cat(state, -1).unflatten(0, (-1, self._num_groups)).movedim(1, -2).flatten(-2)
        if self._stride is None:
            return features
        return features.unflatten(1, self._grid(images)).permute(0, 3, 1, 2)

    def frozen_parts(self, share: float) -> list[str]:
        """Return the names of what freezing a share of the transformer holds: whole blocks, and all that is no block.

        Args:
            share: That of the blocks, from the input on.
        """
        if not share:
            return []
        names = [name for name, _ in self.named_parameters() if not name.startswith("model.blocks.")]
        return names + [f"model.blocks.{index}" for index in range(self._num_blocks_in(share))]

    def cache_frozen_part(self, share: float, cache: FeatureCache) -> None:
        """From now on, compute the frozen part once for each image. No gradient reaches that part any more.

        Args:
            share: As for `frozen_parts`.
            cache: Keeps the results.
        """
        self._cached_part = _CachedPart(self._num_blocks_in(share), cache)

    def __getstate__(self) -> dict[str, object]:
        """A copy, such as that of an EMA, has weights of its own."""
        part = self._cached_part
        return {**vars(self), "_cached_part": part and _CachedPart(part.num_blocks, part.cache)}

    def _num_blocks_in(self, share: float) -> int:
        return round(share * len(self.model.blocks))

    def _grid(self, images: Tensor) -> list[int]:
        """Return the rows and the columns of patches."""
        if self._stride:
            return [side // self._stride for side in images.shape[2:]]
        sides = zip(images.shape[2:], self.model.patch_embed.patch_size, strict=True)
        return [max(1, (side + patch // 2) // patch) for side, patch in sides]

    def _embed(self, images: Tensor) -> Tensor:
        """Return the first block's input, (N x groups of bands, tokens, width)."""
        model = self.model
        rows, columns = self._grid(images)
        patch_height, patch_width = model.patch_embed.patch_size
        if self.band_mixer is not None:
            images = (
                (images.movedim(1, -1) @ self.band_mixer).unflatten(-1, (-1, 3)).permute(0, 3, 4, 1, 2).flatten(0, 1)
            )
        images = interpolate(images, (rows * patch_height, columns * patch_width), mode="bilinear")
        patches = model.patch_embed.norm(model.patch_embed.proj(images).flatten(2).mT)

        num_prefix_positions = 0 if model.no_embed_class else model.num_prefix_tokens
        positions = model.pos_embed[0, num_prefix_positions:].unflatten(0, model.patch_embed.grid_size)
        tokens = [patches + resample_positions(positions, rows, columns).flatten(0, 1)]
        if model.num_prefix_tokens:
            prefix = torch.cat([token for token in (model.cls_token, model.reg_token) if token is not None], 1)
            if num_prefix_positions:
                prefix = prefix + model.pos_embed[:, :num_prefix_positions]
            tokens.insert(0, prefix.expand(patches.shape[0], -1, -1))
        return model.norm_pre(torch.cat(tokens, 1))

    def _through_blocks(self, state: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
        """Run some blocks. The state is the features that have been tapped, and then the tokens while blocks remain."""
        if start == len(self.model.blocks):
            return list(state)
        *features, tokens = state
        for index in range(start, stop):
            tokens = run_block(self.model.blocks[index], tokens)
            if index in self._tapped_blocks:
                features.append(self._tap(tokens))
        return features if stop == len(self.model.blocks) else [*features, tokens]

    def _tap(self, tokens: Tensor) -> Tensor:
        tokens = self.model.fc_norm(self.model.norm(tokens))  # a model has one of the two
        patches = tokens[:, self.model.num_prefix_tokens :]
        if self._stride is None:
            return torch.cat([tokens[:, 0], patches.mean(1)], 1)
        return patches.to(_autocast_type(tokens))


class _CachedPart:
    """The embedding and the first blocks of a backbone, whose results come from a cache."""

    def __init__(self, num_blocks: int, cache: FeatureCache) -> None:
        self.num_blocks = num_blocks
        self.cache = cache
        self._version: object = None
        self._digest = ""
        self._replica: Any = None

    @torch.no_grad()
    def state_for(self, images: Tensor, backbone: TransformerBackbone) -> list[Tensor]:
        """Return the backbone's state after these blocks."""
        self._follow_weights(backbone, _autocast_type(images))
        return self.cache.get(images, self._compute, self._digest)

    def _compute(self, images: Tensor) -> list[Tensor]:
        return self._replica._through_blocks([self._replica._embed(images)], 0, self.num_blocks)

    def _follow_weights(self, backbone: TransformerBackbone, dtype: torch.dtype) -> None:
        """Renew the digest and the replica if the weights have been loaded anew."""
        model = backbone.model
        parts = [model.blocks[index] for index in range(self.num_blocks)]
        parts += [module for module in model.children() if module is not model.blocks]
        weights = [*model.parameters(recurse=False), *(weight for part in parts for weight in part.parameters())]
        version = (dtype, [(weight.data_ptr(), weight._version) for weight in weights])
        if version == self._version:
            return
        layout = (dtype, self.num_blocks, sorted(backbone._tapped_blocks), backbone._stride, repr(model))
        digest = hashlib.sha256(ascii(layout).encode())
        for weight in weights:
            digest.update(weight.detach().contiguous().numpy().data)
        self._version = version
        if digest.hexdigest() == self._digest:
            return
        self._digest = digest.hexdigest()
        self._replica = copy.deepcopy(backbone).eval()
        for layer in self._replica.modules():  # autocast would cast their weights again for each image
            if isinstance(layer, (nn.Linear, nn.Conv2d)):
                layer.to(dtype)


def resample_positions(positions: Tensor, rows: int, columns: int) -> Tensor:
    """Return position embeddings (rows, columns, width) for another grid, bicubically and with antialiasing.

    As matrix products this exports to ONNX at any size, and has a deterministic gradient on a GPU.
    """
    with torch.autocast(positions.device.type, enabled=False):
        down = _resampling_matrix(positions.shape[0], rows, positions.device)
        across = _resampling_matrix(positions.shape[1], columns, positions.device)
        return across @ (down @ positions.float().flatten(1)).unflatten(1, positions.shape[1:])


def _resampling_matrix(old_length: int, new_length: int, device: torch.device) -> Tensor:
    new_centres = torch.arange(new_length, device=device) + 0.5
    step = old_length / (new_centres[-1] + 0.5)
    offsets = torch.arange(old_length, device=device) + 0.5 - new_centres[:, None] * step
    distance = (offsets / step.clamp(min=1)).abs()
    near = ((_BICUBIC_SHARPNESS + 2) * distance - (_BICUBIC_SHARPNESS + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * _BICUBIC_SHARPNESS
    weights = torch.where(distance < 1, near, far) * (distance < 2)
    return weights / weights.sum(1, keepdim=True)


def _band_mixer(bands: int, num_groups: int) -> Tensor | None:
    """Return the matrix from the bands to groups of three, or `None` for three bands.

    The last band fills the last group. If there are too many bands, neighbours are averaged.
    """
    if bands == 3:
        return None
    num_outputs = 3 * num_groups
    mixer = torch.zeros(bands, num_outputs)
    for band in range(bands):
        mixer[band, band * num_outputs // max(bands, num_outputs)] = 1
    mixer[-1, bands:] = 1
    return mixer / mixer.sum(0)


def _autocast_type(tensor: Tensor) -> torch.dtype:
    """Return the type in which a matrix product on this tensor's device would be computed."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
