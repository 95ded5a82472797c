"""Giving a model's frozen transformer the feature cache that the settings ask for."""

from functools import lru_cache
from pathlib import Path

from torch import nn

from treadle._distributed.devices import find_device, local_world_size
from treadle._recipes.core.freezing import transformers_in
from treadle._recipes.core.settings import Settings
from treadle._recipes.image.settings import ImageSettings
from treadle._vision.feature_cache import FeatureCache


def cache_frozen_features(model: nn.Module, settings: Settings, cache: FeatureCache | None = None) -> None:
    """Have a transformer compute its frozen part once for each view, if the settings allow that.

    A GPU computes a batch sooner than the CPU could look it up. A compiled or sharded model cannot be cut in two.
    Without a `cache`, it takes the one that the runs of this process share.
    """
    if not isinstance(settings, ImageSettings) or not settings.views or not settings.freeze:
        return
    if settings.freeze_epochs is not None or settings.compile or settings.parallel != "ddp":
        return
    if find_device(settings.device).type == "cpu":
        cache = cache or _cache_for_new_run(settings)
        for transformer in transformers_in(model).values():
            transformer.cache_frozen_part(settings.freeze, cache)


def _cache_for_new_run(settings: ImageSettings) -> FeatureCache:
    folder = Path(settings.cache_dir) if settings.cache_dir else None
    disk_mb = settings.cache_disk_mb // local_world_size()  # each process spends its own
    cache = shared_feature_cache(settings.feature_cache_mb, disk_mb, folder)
    cache.begin_run()
    return cache


@lru_cache(maxsize=1)
def shared_feature_cache(memory_mb: int, disk_mb: int, folder: Path | None) -> FeatureCache:
    """Return one cache for the runs of a process, such as the folds of a cross-validation or a sweep's trials."""
    return FeatureCache(memory_mb, disk_mb, folder and folder.absolute())
