"""A feature cache for one pass over the data, in which several models with the same frozen part see each image."""

from torch import Tensor

from treadle._vision.feature_cache import FeatureCache

_MEMORY_MB = 256


class RecentFeatures(FeatureCache):
    """Makes room by forgetting the oldest features, so that memory stays flat. It writes nothing to disk."""

    def __init__(self, memory_mb: int = _MEMORY_MB) -> None:
        super().__init__(memory_mb)

    def _store(self, key: str, features: list[Tensor]) -> None:
        num_bytes = sum(part.nbytes for part in features)
        while self._memory and num_bytes > self._free_bytes:
            oldest = self._memory.pop(next(iter(self._memory)))
            self._free_bytes += sum(part.nbytes for part in oldest)
        super()._store(key, features)
