"""The bag-of-tricks network of Luo et al. (2019), and its losses: cross-entropy and the batch-hard triplet loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

import treadle
from treadle.vision import ImageNetwork
from treadle.vision.networks import ClosedForm, Normalize, TransformerBackbone, Whitening, make_backbone, timm_model

from .dataset import IDENTITY
from .settings import ReidSettings

_MAX_IMAGES_TO_FIT = 20_000
_LOGIT_OF_A_PERFECT_MATCH = 10


class Embedder(ImageNetwork):
    """Maps uint8 images to their pooled features and their embeddings: the vectors before and after the neck.

    Args:
        settings: The recipe's settings.
        num_identities: The outputs of the classifier, which only the training loss uses.
        bands: The input's channels.
        pretrained: Whether to load the backbone's pretrained weights.
    """

    def __init__(self, settings: ReidSettings, num_identities: int, bands: int = 3, *, pretrained: bool) -> None:
        super().__init__()
        self.normalize = Normalize.for_model(settings.model, bands)
        self.stages = settings.stages
        if settings.model == "small":
            self.backbone, levels = make_backbone("small", bands, settings.image_size, pretrained=False)
            stage_channels = list(levels.values())
        else:
            options: dict[str, Any] = {"output_stride": 16} if settings.last_stride == 1 else {}
            backbone = timm_model(
                settings.model,
                settings.image_size,
                pretrained=pretrained,
                features_only=True,
                in_chans=bands,
                **options,
            )
            self.backbone = backbone
            stage_channels = backbone.feature_info.channels()
        num_features = sum(stage_channels[-self.stages :])
        self.neck = _Neck(num_features)
        self.classifier = nn.Linear(num_features, num_identities, bias=False)
        nn.init.normal_(self.classifier.weight, std=0.001)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        feature_maps = self.backbone(self.normalize(images))[-self.stages :]
        pooled = torch.cat([feature_map.float().mean((2, 3)) for feature_map in feature_maps], 1)
        return pooled, self.neck(pooled)

    def head(self) -> nn.Module:
        """Return the layers that pretrained weights do not cover."""
        head = nn.ModuleList([self.neck, self.classifier])
        return self.with_first_layer(head, bands=len(self.normalize.mean))

    def bare(self) -> nn.Module:
        """Return the backbone, into which a timm checkpoint is loaded."""
        return self.backbone


class TransformerEmbedder(ImageNetwork):
    """An `Embedder` on a vision transformer. Its neck is a whitening that is fitted in closed form, and a scale.

    Args:
        settings: The recipe's settings.
        num_identities: The outputs of the classifier, which only the training loss uses.
        bands: The input's channels.
        pretrained: Whether to load the transformer's pretrained weights.
    """

    def __init__(self, settings: ReidSettings, num_identities: int, bands: int, *, pretrained: bool) -> None:
        super().__init__()
        self.normalize = Normalize.for_model(settings.model, bands)
        self.backbone = TransformerBackbone(settings.model, bands, pretrained=pretrained, quarters=settings.stages)
        self.neck = _WhiteningNeck(self.backbone.channels)
        self.classifier = nn.Linear(self.backbone.channels, num_identities, bias=False)
        nn.init.zeros_(self.classifier.weight)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.neck(self.backbone(self.normalize(images)))
        return embeddings, embeddings

    def head(self) -> nn.Module:
        return nn.ModuleList([self.neck, self.classifier])

    def bare(self) -> nn.Module:
        return self.backbone.model

    def closed_form(self) -> ClosedForm | None:
        """Return the fit of the whitening, and of the classifier to each identity's mean embedding."""
        return ClosedForm(
            lambda model, batch: (model.backbone(model.normalize(batch[0])), batch[1][:, IDENTITY]),
            self._fit,
            _MAX_IMAGES_TO_FIT,
            has_weights=bool(self.classifier.weight.any()),
        )

    @torch.no_grad()
    def _fit(self, features: Tensor, identities: Tensor) -> None:
        self.neck.whitening.fit(features, identities)
        embeddings = self.neck(features.to(self.neck.scale.device)).cpu()
        sums = torch.zeros(self.classifier.weight.shape).index_add_(0, identities, embeddings)
        typical_length = embeddings.norm(dim=1).mean().clamp(min=1e-6)
        self.classifier.weight.copy_(normalize(sums) * _LOGIT_OF_A_PERFECT_MATCH / typical_length)


class _WhiteningNeck(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.whitening = Whitening(num_features)
        self.scale = nn.Parameter(torch.ones(num_features))

    def forward(self, pooled: Tensor) -> Tensor:
        return self.whitening(pooled) * self.scale


class _Neck(nn.Module):
    """BatchNorm without a bias (BNNeck), so that embeddings lie around the origin and their angles tell them apart."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(num_features, affine=False)
        self.scale = nn.Parameter(torch.ones(num_features))

    def forward(self, pooled: Tensor) -> Tensor:
        return self.norm(pooled) * self.scale


class Objective:
    """The Trainer's objective: the weighted losses in training, and the embeddings for the metric in evaluation.

    There is no loss in evaluation: its identities have no classes, and a triplet would depend on the batch.
    """

    def __init__(self, settings: ReidSettings) -> None:
        self._settings = settings

    def __call__(self, model: Embedder | TransformerEmbedder, batch: Sequence[Tensor]) -> treadle.Result:
        images, tags = batch
        if not model.training:
            no_loss = torch.zeros((), device=images.device)
            return treadle.Result(no_loss, self.embed(model, batch), tags, weight=0)

        settings = self._settings
        pooled, embeddings = model(images)
        identities = tags[:, IDENTITY]
        losses = {}
        logs = {}
        per_sample_loss = None
        if settings.cross_entropy:
            logits = model.classifier(embeddings)
            loss = cross_entropy(logits, identities, label_smoothing=settings.label_smoothing)
            losses["loss/cross_entropy"] = settings.cross_entropy * loss
            per_sample_loss = cross_entropy(logits.detach(), identities, reduction="none")
            logs["accuracy"] = (logits.argmax(1) == identities).float().mean()
        if settings.triplet:
            loss = batch_hard_triplet(treadle.gather(pooled), treadle.gather(identities), settings.margin)
            losses["loss/triplet"] = settings.triplet * loss
        return treadle.Result(losses, logs=logs, per_sample=per_sample_loss)

    def embed(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        """Return the batch's embeddings, of length 1. With `flip_test`, each is averaged with its mirror image's."""
        images = batch[0]  # (batch, height, width, bands)
        _, embeddings = model(images)
        if self._settings.flip_test:
            _, mirrored = model(images.flip(2))
            embeddings = embeddings + mirrored
        return normalize(embeddings.float())


def batch_hard_triplet(vectors: Tensor, identities: Tensor, margin: float) -> Tensor:
    """Return the triplet loss: an image's farthest positive should be nearer than its nearest negative by `margin`."""
    with torch.autocast(vectors.device.type, enabled=False):
        centred = vectors - vectors.mean(0)  # smaller squares lose less in the subtraction
        squared_norms = centred.square().sum(1)
        squared_distances = squared_norms[:, None] + squared_norms - 2 * centred @ centred.T
        distances = squared_distances.clamp(min=1e-12).sqrt()
    is_positive = identities[:, None] == identities
    hardest_positive = distances.where(is_positive, 0).amax(1)
    hardest_negative = distances.where(~is_positive, torch.inf).amin(1)
    return (hardest_positive - hardest_negative + margin).relu().mean()
