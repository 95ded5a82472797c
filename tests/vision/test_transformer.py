"""The transformer backbone against timm's own forward pass, its feature cache, and the closed-form fits."""

import copy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import Ridge
from timm.layers import resample_abs_pos_embed
from torch.nn.functional import normalize

from treadle._vision.closed_form import Whitening, fit_ridge
from treadle._vision.feature_cache import FeatureCache
from treadle._vision.transformer import TransformerBackbone, resample_positions
from treadle._vision.transformer_names import DEFAULT_TRANSFORMER, is_transformer


def backbone(name="test_vit", bands=3, **options):
    torch.manual_seed(0)
    return TransformerBackbone(name, bands, pretrained=False, **options).eval()


def images(count=3, bands=3, height=32, width=80):
    return torch.randn(count, bands, height, width, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("grid", [(3, 5), (10, 10), (14, 23), (1, 1)])
def test_positions_are_resampled_as_timm_does(grid):
    positions = torch.randn(10, 10, 8, generator=torch.Generator().manual_seed(0))
    expected = resample_abs_pos_embed(positions.view(1, 100, 8), grid, num_prefix_tokens=0)
    torch.testing.assert_close(resample_positions(positions, *grid).view(1, -1, 8), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["test_vit", "vit_wee_patch16_reg1_gap_256"])
@torch.no_grad()
def test_the_features_of_an_oblong_image_are_timms(name):
    pooled = backbone(name)
    oracle = timm.create_model(name, num_classes=0, dynamic_img_size=True).eval()
    oracle.load_state_dict(pooled.model.state_dict())
    tokens = oracle.fc_norm(oracle.forward_features(images()))
    patches = tokens[:, oracle.num_prefix_tokens :]
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(pooled(images()), torch.cat([tokens[:, 0], patches.mean(1)], 1), **close)
    torch.testing.assert_close(backbone(name, stride=16)(images()), patches.mT.unflatten(2, (2, 5)), **close)


def test_transformers_are_told_by_their_names():
    plain = [DEFAULT_TRANSFORMER, "vit_base_patch16_clip_224.openai", "deit3_small_patch16_224"]
    others = [
        "resnet18",
        "small",
        "vit_small_patch16_dinov3",
        "vit_small_r26_s32_224",
        "deit_tiny_distilled_patch16_224",
    ]
    assert all(map(is_transformer, plain))
    assert not any(map(is_transformer, others))


@pytest.mark.parametrize("stride", [None, 16])
@pytest.mark.parametrize("bands", [1, 2, 4, 8, 13])
@torch.no_grad()
def test_every_band_reaches_the_features(bands, stride):
    network = backbone(bands=bands, stride=stride, quarters=2)
    batch = images(1, bands)
    changed = batch.repeat(bands, 1, 1, 1)
    changed[range(bands), range(bands)] *= -1
    features = network(torch.cat([batch, changed]))
    assert features.shape[1] == network.channels
    assert ((features[1:] - features[0]).flatten(1).abs().amax(1) > 1e-3).all()


@torch.no_grad()
def test_the_first_three_bands_give_the_features_of_the_colour_image():
    batch = images(bands=4)
    colour = backbone()(batch[:, :3])
    torch.testing.assert_close(backbone(bands=4)(batch)[:, : colour.shape[1]], colour, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("share", [0.5, 1])
@pytest.mark.parametrize("storage", [(0, 0), (1, 0), (0, 1)])
def test_cached_features_have_the_same_bits_in_any_batch_and_from_any_storage(storage, share, is_mixed):
    plain, cached, cold = (backbone(bands=4, stride=16, quarters=3) for _ in range(3))
    cached.cache_frozen_part(share, FeatureCache(*storage, Path("cache")))
    cold.cache_frozen_part(share, FeatureCache(0))
    batch = images(bands=4)
    with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
        cached(batch[1:].flip(0))
        features = cached(batch)
        assert torch.equal(features, cold(batch))
        torch.testing.assert_close(features, plain(batch), atol=0.1 if is_mixed else 1e-4, rtol=0)
    assert len(list(Path("cache").glob("*"))) == 3 * storage[1]
    assert features.requires_grad == (share < 1)


@pytest.mark.parametrize("depends_on_batch", [False, True])
def test_images_are_computed_together_only_where_that_changes_no_bit(depends_on_batch):
    sizes = []

    def compute(batch):
        sizes.append(len(batch))
        return [batch + depends_on_batch * 1e-6 * (len(batch) - 1)]

    batch = images(19, height=64, width=64)
    assert torch.equal(FeatureCache(0).get(batch, compute, "sum")[0], batch)
    assert sizes[2:] == ([1] * 19 if depends_on_batch else [8, 8, 1, 1, 1])


def test_each_image_is_computed_once_and_again_if_its_entry_is_damaged():
    computed = []

    def compute(image):
        computed.append(image)
        return [image * 2]

    for _ in range(2):
        assert torch.equal(FeatureCache(0, 1, Path("cache")).get(images(), compute, "double")[0], images() * 2)
    assert len(computed) == 3
    entry = next(Path("cache").iterdir())
    entry.write_bytes(entry.read_bytes()[:-100] + bytes(100))
    assert torch.equal(FeatureCache(0, 1, Path("cache")).get(images(), compute, "double")[0], images() * 2)
    assert len(computed) == 4


@torch.no_grad()
def test_other_weights_get_no_stale_features():
    cached = backbone()
    cached.cache_frozen_part(1, FeatureCache(1))
    before = cached(images())
    twin = copy.deepcopy(cached)
    other = TransformerBackbone("test_vit", 3, pretrained=False).eval()
    cached.load_state_dict(other.state_dict())
    torch.testing.assert_close(cached(images()), other(images()), atol=1e-4, rtol=0)
    assert torch.equal(twin(images()), before)


@pytest.mark.parametrize(("count", "width"), [(200, 10), (30, 80)])
def test_the_ridge_fit_is_scikit_learns_at_the_strength_that_cross_validates_best(count, width):
    rng = np.random.default_rng(0)
    features = rng.normal(2, 1, (count, width))
    targets = features[:, :3] @ rng.normal(size=(3, 2)) + rng.normal(0, 2, (count, 2))
    centred = features - features.mean(0)

    def generalised_error(alpha):
        hat = centred @ np.linalg.solve(centred.T @ centred + alpha * np.eye(width), centred.T) + 1 / count
        return np.square(targets - hat @ targets).sum() / (1 - np.trace(hat) / count) ** 2

    alpha = min(np.logspace(-3, 2, 21) * count * centred.var(), key=generalised_error)
    oracle = Ridge(alpha).fit(features, targets)
    weight, bias = fit_ridge(torch.tensor(features).float(), torch.tensor(targets).float())
    np.testing.assert_allclose(weight, oracle.coef_, atol=1e-4)
    np.testing.assert_allclose(bias, oracle.intercept_, atol=1e-3)


def test_features_that_never_vary_give_the_mean_target():
    weight, bias = fit_ridge(torch.ones(4, 3), torch.tensor([[0.0], [1], [1], [1]]))
    assert not weight.any()
    assert bias.item() == 0.75


def test_whitening_finds_identities_that_a_nuisance_hides():
    generator = torch.Generator().manual_seed(0)
    identities = torch.arange(40).repeat_interleave(4)
    features = torch.randn(40, 256, generator=generator)[identities]
    features[:, 0] += 100 * torch.randn(160, generator=generator)

    def share_matched(embeddings):
        similarities = (normalize(embeddings) @ normalize(embeddings).T).fill_diagonal_(-2)
        return (identities[80:][similarities.argmax(1)] == identities[80:]).float().mean()

    whitening = Whitening(256)
    assert torch.equal(whitening(features), features)
    whitening.fit(features[:80], identities[:80])
    assert share_matched(whitening(features[80:])) > 0.9 > 0.8 > share_matched(features[80:])
