"""Every measure of the engine's speed, one after the other, in about half an hour on a CPU: `make benchmark`.

`make benchmark DATA=FOLDER` adds the time to a score, which takes hours.
"""

import platform
import shlex
import subprocess
import sys
from pathlib import Path

import torch

MEASURES = [
    "steps.py run",
    "steps.py tiny",
    "steps.py resnet",
    "image_pipeline.py",
    "stall.py",
    "segmentation_metrics.py",
    "long_runs.py resume",
    "long_runs.py start",
    "long_runs.py million",
]

if torch.cuda.is_available():
    MEASURES += ["gpu.py small jpegs"]
if sys.argv[1:]:
    MEASURES += [f"time_to_score.py {shlex.quote(sys.argv[1])}"]

gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(f"{platform.machine()}, {gpu}, Python {platform.python_version()}, torch {torch.__version__}", flush=True)
for measure in MEASURES:
    script, *arguments = shlex.split(measure)
    subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)
