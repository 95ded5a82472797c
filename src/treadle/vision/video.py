"""Video: its frames in order, paths that stand for frames, and writing. These need the extra `video`."""

from treadle._vision.video.containers import is_video
from treadle._vision.video.frame_paths import frame_path
from treadle._vision.video.reading import Frame, Video
from treadle._vision.video.writing import VideoWriter

__all__ = ["Frame", "Video", "VideoWriter", "frame_path", "is_video"]
