"""Time exported files in ONNX Runtime, taking turns: `python benchmarks/onnx_latency.py WIDE.onnx SLIM.onnx`."""

import argparse
import json
import statistics
import time

import numpy as np
import onnxruntime

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+")
parser.add_argument("--size", type=int, nargs=2, default=(384, 480), help="the height and width, where they are free")
parser.add_argument("--threads", type=int, default=1)
arguments = parser.parse_args()

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = arguments.threads
options.add_session_config_entry("session.force_spinning_stop", "1")
sessions = [onnxruntime.InferenceSession(file, options) for file in arguments.files]
shape = json.loads(sessions[0].get_modelmeta().custom_metadata_map["inputs"])["images"]["shape"]
free = {"batch": 1, "height": arguments.size[0], "width": arguments.size[1]}
images = np.random.default_rng(0).integers(256, size=[free.get(size, size) for size in shape], dtype=np.uint8)

times = [[] for _ in sessions]
for _ in range(23):
    for session, session_times in zip(sessions, times, strict=True):
        start = time.perf_counter()
        session.run(None, {"images": images})
        session_times.append(1000 * (time.perf_counter() - start))
for file, session_times in zip(arguments.files, times, strict=True):
    low, middle, high = statistics.quantiles(session_times[3:])
    print(f"{file}: {middle:.1f} ms ({low:.1f} to {high:.1f}), {statistics.median(times[0][3:]) / middle:.2f} times")
