"""The peak memory of reading ten million rows of a long table into data sets, with torch loaded.

python benchmarks/table_memory.py
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from treadle._builtin_recipes.timeseries.recipe import Timeseries
from treadle._builtin_recipes.timeseries.settings import TimeseriesSettings

SUBJECTS = 20_000
ROWS_EACH = 500

with tempfile.TemporaryDirectory() as folder:
    rng = np.random.default_rng(0)
    with Path(folder, "rows.csv").open("w") as file:
        file.write("subject,time,variable,value\n")
        for subject in range(SUBJECTS):
            rows = zip(
                np.sort(rng.uniform(0, 48, ROWS_EACH)).tolist(), rng.integers(40, size=ROWS_EACH).tolist(), strict=True
            )
            file.writelines(f"{100_000 + subject},{at:.3f},variable {n},{n + at / 7:.4f}\n" for at, n in rows)
    Path(folder, "labels.csv").write_text(
        "subject,label\n" + "".join(f"{100_000 + n},{n % 2}\n" for n in range(SUBJECTS))
    )
    start = time.process_time()
    Timeseries(TimeseriesSettings(), None, print).read(folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{peak / 1e9:.2f} GB at the peak, {time.process_time() - start:.0f} CPU s")
