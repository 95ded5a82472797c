"""The bag-of-tricks network of Luo et al. (2019), and its losses."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

import treadle
from treadle._recipes.image.first_layer import with_first_layer
from treadle._recipes.reid.settings import ReidSettings
from treadle._vision import pyramid
from treadle._vision.networks import ImageNetwork, Normalize


class Embedder(ImageNetwork):
    """Gives the pooled features and the embedding: the vectors before and after the neck."""

    def __init__(self, settings: ReidSettings, identities: int, bands: int = 3, *, pretrained: bool) -> None:
        super().__init__()
        self.normalize, self.stages = Normalize.for_model(settings.model, bands), settings.stages
        if settings.model == "small":
            self.backbone, levels = pyramid.backbone("small", bands, settings.image_size, pretrained=False)
            widths = list(levels.values())
        else:
            finer = {"output_stride": 16} if settings.last_stride == 1 else {}
            network = pyramid.feature_maps(
                settings.model, settings.image_size, pretrained=pretrained, in_chans=bands, **finer
            )
            self.backbone, widths = network, network.feature_info.channels()
        self.neck = _Neck(width := sum(widths[-self.stages :]))
        self.classifier = nn.Linear(width, identities, bias=False)
        nn.init.normal_(self.classifier.weight, std=0.001)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.backbone(self.normalize(images))[-self.stages :]
        pooled = torch.cat([each.float().mean((2, 3)) for each in maps], 1)
        return pooled, self.neck(pooled)

    def head(self) -> nn.Module:
        return with_first_layer(nn.ModuleList([self.neck, self.classifier]), self.backbone, len(self.normalize.mean))

    def bare(self) -> nn.Module:
        return self.backbone


class _Neck(nn.Module):
    """BatchNorm without a bias, so that embeddings lie around the origin and their angles tell them apart."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.scale = nn.BatchNorm1d(width, affine=False), nn.Parameter(torch.ones(width))

    def forward(self, pooled: Tensor) -> Tensor:
        return self.norm(pooled) * self.scale


class Objective:
    """There is no loss in evaluation: its identities have no classes, and a triplet would depend on the batch."""

    def __init__(self, settings: ReidSettings) -> None:
        self._settings = settings

    def __call__(self, model: Embedder, batch: Sequence[Tensor]) -> treadle.Result:
        (images, tags), settings = batch, self._settings
        if not model.training:
            return treadle.Result(torch.zeros((), device=images.device), self.embed(model, batch), tags, weight=0)
        (pooled, embeddings), identities, terms, logs, each = model(images), tags[:, 0], {}, {}, None
        if settings.cross_entropy:
            logits = model.classifier(embeddings)
            loss = cross_entropy(logits, identities, label_smoothing=settings.label_smoothing)
            terms["loss/cross_entropy"] = settings.cross_entropy * loss
            each = cross_entropy(logits.detach(), identities, reduction="none")
            logs["accuracy"] = (logits.argmax(1) == identities).float().mean()
        if settings.triplet:
            loss = batch_hard_triplet(treadle.gather(pooled), treadle.gather(identities), settings.margin)
            terms["loss/triplet"] = settings.triplet * loss
        return treadle.Result(terms, logs=logs, per_sample=each)

    def embed(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        embeddings = model(batch[0])[1]
        return normalize((embeddings + model(batch[0].flip(2))[1] if self._settings.flip_test else embeddings).float())


def batch_hard_triplet(vectors: Tensor, identities: Tensor, margin: float) -> Tensor:
    """Each image's farthest own should be nearer, by the margin, than its nearest other."""
    with torch.autocast(vectors.device.type, enabled=False):
        centred = vectors - vectors.mean(0)  # smaller squares lose less in the subtraction
        squares = centred.square().sum(1)
        distances = (squares[:, None] + squares - 2 * centred @ centred.T).clamp(min=1e-12).sqrt()
    is_own = identities[:, None] == identities
    return (distances.where(is_own, 0).amax(1) - distances.where(~is_own, torch.inf).amin(1) + margin).relu().mean()
