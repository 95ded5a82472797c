"""Reading videos, which needs the extra `video`, and predicting their frames with a recipe."""

from treadle._recipes.image.video_predictor import VideoPredictor
from treadle._vision.video.containers import is_video
from treadle._vision.video.frame_paths import frame_path
from treadle._vision.video.reading import Frame, Video

__all__ = ["Frame", "Video", "VideoPredictor", "frame_path", "is_video"]
