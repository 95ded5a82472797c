"""Heat maps by occlusion, for scores and networks whose true cause is known."""

import numpy as np
import pytest
import torch

from treadle._vision.occlusion import cell_effects, draw_heat_map, grid_shape


def with_spots(*cells):
    """A dark image of 6 x 8 cells, of which these are bright."""
    image = torch.full((24, 32, 3), 20, dtype=torch.uint8)
    for row, column in cells:
        image[4 * row : 4 * row + 4, 4 * column : 4 * column + 4] = 250
    return image


def strongest(effects, count):
    return {divmod(index, effects.shape[1]) for index in effects.flatten().topk(count).indices.tolist()}


def test_a_spots_gain_is_spread_over_its_neighbours_whatever_a_blank_image_scores():
    def score(images):
        is_blank = images.amax((1, 2, 3)) == images.amin((1, 2, 3))
        return images[:, 9, 13, 0] + 1000.0 * is_blank

    image = with_spots((2, 3))
    image[::4, ::4] = 21  # so that no window is blank
    expected = torch.zeros(6, 8, dtype=torch.float64)
    expected[1:4, 2:5] = (250 - 20) * torch.tensor([[1, 2, 1], [2, 4, 2], [1, 2, 1]]) / 16
    assert torch.equal(cell_effects(image, score, (6, 8), batch_size=9), expected)


@pytest.mark.parametrize("shape", [(6, 8), (3, 4), (2, 2), (1, 8)])
def test_evidence_that_lies_everywhere_alike_gives_a_flat_map(shape):
    image = torch.full((24, 32, 3), 20, dtype=torch.uint8)
    image[::4, ::4] = 250
    effects = cell_effects(image, lambda images: (images == 250).sum((1, 2, 3)), shape, batch_size=64)
    assert effects.min() > 0
    torch.testing.assert_close(effects, effects.mean().expand(shape))


@pytest.mark.parametrize("cell", [(0, 0), (1, 1), (2, 5), (5, 3), (4, 7)])
def test_the_peak_is_at_the_cause_also_beside_an_edge_and_far_cells_have_no_effect(cell):
    effects = cell_effects(with_spots(cell), lambda images: images.amax((1, 2, 3)), (6, 8), batch_size=64)
    assert strongest(effects, 1) == {cell}
    assert (effects.nonzero() - torch.tensor(cell)).abs().max() == 1


@pytest.mark.parametrize("combine", [torch.maximum, torch.minimum], ids=["either suffices", "both are needed"])
def test_two_causes_are_both_found_and_a_bystander_is_not(combine):
    def score(images):
        return combine(images[:, 5, 5, 0], images[:, 17, 25, 0])

    effects = cell_effects(with_spots((1, 1), (4, 6), (4, 1)), score, (6, 8), batch_size=64)
    assert strongest(effects, 2) == {(1, 1), (4, 6)}
    assert effects[4, 1] == 0


@pytest.mark.slow
def test_a_frozen_transformer_with_a_head_on_its_class_token_and_patch_mean_is_explained():
    from sklearn.linear_model import LogisticRegression
    from timm.models.vision_transformer import VisionTransformer

    torch.manual_seed(0)
    backbone = VisionTransformer((24, 32), 4, embed_dim=32, depth=2, num_heads=2, num_classes=0).eval()

    @torch.no_grad()
    def features(images):
        tokens = backbone.forward_features(images.permute(0, 3, 1, 2) / 128 - 1)
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    images = torch.randint(100, 156, (120, 24, 32, 3), dtype=torch.uint8)
    cells = torch.randperm(48).repeat(5).view(120, 2)
    for index, pair in enumerate(cells.tolist()):  # every image has a blue spot, and every other one a red spot
        for cell, colour in zip(pair, [(0, 0, 255), (255, 0, 0)][: 1 + index % 2], strict=False):
            row, column = divmod(cell, 8)
            images[index, 4 * row : 4 * row + 4, 4 * column : 4 * column + 4] = torch.tensor(colour)
    head = LogisticRegression(C=1e3, max_iter=1000).fit(features(images[:100]), np.arange(100) % 2)
    for index in range(101, 120, 2):
        effects = cell_effects(
            images[index], lambda batch: torch.tensor(head.decision_function(features(batch))), (6, 8), batch_size=128
        )
        assert effects.argmax() == cells[index, 1]


def test_cells_are_about_square_and_no_smaller_than_a_pixel():
    assert [grid_shape(224, 224, 7), grid_shape(100, 400, 8), grid_shape(4, 4, 7)] == [(7, 7), (4, 16), (4, 4)]


def test_a_faint_map_stays_faint_and_what_the_model_does_not_see_is_dimmed():
    picture = np.full((40, 80, 3), 100, np.uint8)
    effects = np.array([[1.0, 0.0], [0.0, -1.0]])
    drawn = draw_heat_map(picture, effects, (0.25, 0, 0.75, 1), faint_total=2).astype(int)
    assert drawn[2, 22, 0] > drawn[2, 22, 2] + 100
    assert drawn[37, 57, 2] > drawn[37, 57, 0] + 100
    assert drawn[:, :20].max() == drawn[:, 60:].max() < 50
    assert np.abs(draw_heat_map(picture, effects / 1000, (0, 0, 1, 1), faint_total=2) - 100.0).max() <= 1
