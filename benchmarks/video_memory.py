"""The peak memory of `treadle predict` on a minute of generated video and on an hour. Options go to the command."""

import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from predict_memory import SETTINGS, make_images, peak_mb

FPS = 25
MINUTES = (1, 60)
MOST_MB = 20


def make_video(path: Path, num_frames: int) -> None:
    """Frames of 9 kB, so that keeping an hour's would take 800 MB, and a sample for each over 20."""
    texture = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    frames = [av.VideoFrame.from_ndarray(np.roll(texture, shift, 1), "rgb24") for shift in range(64)]
    frames = [frame.reformat(format="yuv420p") for frame in frames]
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", FPS, {"preset": "ultrafast"}, width=64, height=48, thread_count=1)
        for number in range(num_frames):
            frame = frames[number % len(frames)]
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))


def main() -> None:
    peaks = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_images(folder / "data", 20, 10)
        peak_mb("train", "classify", folder / "data", "--out", folder / "run", *SETTINGS)
        for minutes in MINUTES:
            video = folder / f"{minutes}.mp4"
            num_frames = minutes * 60 * FPS
            make_video(video, num_frames)
            start = time.perf_counter()
            peaks.append(peak_mb("predict", folder / "run", video, "--out", folder / f"{minutes}.csv", *sys.argv[1:]))
            print(f"{num_frames:>6,} frames: {peaks[-1]:.0f} MB, {time.perf_counter() - start:.0f} s", flush=True)
    print(f"{peaks[1] - peaks[0]:.0f} MB more; the limit is {MOST_MB}.")
    sys.exit(peaks[1] - peaks[0] >= MOST_MB)


if __name__ == "__main__":
    main()
