"""Mean IoU and accuracy for a batch of 8 x 11 x 360 x 480 logits: `python benchmarks/segmentation_metrics.py`."""

import time

import torch
from _timing import in_turns, show, synchronize
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassJaccardIndex

from treadle import metrics

torch.set_num_threads(1)
device = "cuda" if torch.cuda.is_available() else "cpu"
logits = torch.randn(8, 11, 360, 480, device=device)
masks = torch.randint(12, (8, 360, 480), device=device)
options = {"num_classes": 11, "ignore_index": 11, "validate_args": False}


def timed(*metric_objects):
    def measure():
        start = time.perf_counter()
        for metric in metric_objects:
            metric.update(logits, masks)
        synchronize(device)
        return 1e3 * (time.perf_counter() - start)

    return measure


theirs = MetricCollection([MulticlassJaccardIndex(**options), MulticlassAccuracy(average="micro", **options)]).to(
    device
)
ours = metrics.IoU(11, ignore_index=11), metrics.Accuracy(ignore_index=11)
show("Mean IoU and accuracy, for a batch", in_turns({"torchmetrics": timed(theirs), "Treadle": timed(*ours)}, 9), "ms")
wanted = theirs.compute()
assert abs(ours[0].compute() - wanted["MulticlassJaccardIndex"]) < 1e-5
assert abs(ours[1].compute() - wanted["MulticlassAccuracy"]) < 1e-5
