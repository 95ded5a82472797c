"""The re-identification metric's time at the size of Market-1501, and its memory at that of MSMT17.

python benchmarks/retrieval.py
"""

import resource
import sys
import time

import torch

from treadle._builtin_recipes.reid.listing import GALLERY, QUERY
from treadle._builtin_recipes.reid.ranking import retrieval_scores


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


# The larger comes first, since a process has only one peak.
for name, queries, gallery, identities in (("MSMT17", 11_659, 82_161, 3_060), ("Market-1501", 3_368, 15_913, 750)):
    torch.manual_seed(0)
    count = queries + gallery
    embeddings = torch.randn(count, 2048)  # noise is the slowest case: the last match is near the end of the gallery
    roles = torch.tensor([QUERY] * queries + [GALLERY] * gallery)
    tags = torch.stack([torch.randint(identities, (count,)), torch.randint(6, (count,)), roles], 1)
    before = peak()
    start = time.perf_counter()
    retrieval_scores(embeddings, tags)
    print(f"{name}: {time.perf_counter() - start:.1f} s; the peak rose by {(peak() - before) / 1e9:.2f} GB")
