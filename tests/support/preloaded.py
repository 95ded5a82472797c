"""What the server of `processes` imports once, so that none of the hundreds of processes that it forks has to."""

import gc
import importlib
import pkgutil

import treadle
from support import speedups

LIBRARIES = """
hypothesis matplotlib.backends.backend_agg matplotlib.figure playwright.sync_api pytest scipy.stats
segmentation_models_pytorch sklearn.calibration sklearn.datasets sklearn.ensemble sklearn.metrics
tensorboard.backend.event_processing.event_accumulator tensorboardX.proto.event_pb2 timm torch._dynamo
torch._inductor.config torch.distributed.fsdp torch.distributed.run torch.distributed.tensor torchmetrics
"""

gc.disable()  # importing makes millions of objects, and hardly any garbage
for name in [*LIBRARIES.split(), *(module.name for module in pkgutil.walk_packages(treadle.__path__, "treadle."))]:
    importlib.import_module(name)
gc.freeze()  # or a fork's first collection would copy every page
gc.enable()
speedups.skip_disk_flushes()
speedups.use_huge_pages()
