"""The files that `treadle predict` writes for videos. Each grows by appending, a stretch of frames at a time."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle._commands.video_inputs import output_names
from treadle._recipes.core.destinations import file_or_folder
from treadle._recipes.core.writer import staged_rows
from treadle._recipes.image.video_predictor import VideoPredictor
from treadle._run.files import PARTIAL, atomic_write, reporting_write_errors, sync_file
from treadle._run.staging import StagedOutput
from treadle._run.text import csv_lines
from treadle._vision.video.captions import with_caption
from treadle._vision.video.reading import Frame, Video
from treadle._vision.video.writing import VideoWriter, join_videos

_VIDEO_COLUMNS = ("video", "name", "width", "height", "fps", "frames", "damage")
_LENGTH_BYTES = 8


class VideoOutputs:
    """A table of all frames and one of the videos. Each video may have the recipe's file, and a video of the results.

    Args:
        predictor: the recipe's.
        paths: the videos.
        out: the command's `--out`.
        draws: whether to write videos of the results.
    """

    def __init__(self, predictor: VideoPredictor, paths: Sequence[Path], out: Path, *, draws: bool) -> None:
        self._predictor = predictor
        self._draws = draws
        self._names = dict(zip(paths, output_names(paths), strict=True))
        self.destination, self._table = file_or_folder(out, [".csv"])
        self._stem = Path(self._table).stem
        self._videos_table = f"{self._stem}-videos.csv"
        self.files = [self._table, self._videos_table, *(name for path in paths for name in self._files_of(path))]

    def headers(self) -> dict[str, bytes]:
        """Return the start of both tables."""
        columns = ["video", "frame", "seconds", *self._predictor.columns()]
        return {self._table: csv_lines([columns]), self._videos_table: csv_lines([_VIDEO_COLUMNS])}

    def stretch(self, video: Video, frames: Sequence[Frame], predictions: Sequence[Any]) -> dict[str, bytes]:
        """Return what some frames add to each file."""
        predictor = self._predictor
        pairs = list(zip(frames, predictions, strict=True))
        rows = (
            (str(video.path), frame.index, round(frame.seconds, 6), *cells)
            for frame, prediction in pairs
            for cells in predictor.rows(prediction)
        )
        additions = {self._table: csv_lines(rows)}
        if predictor.FILE:
            entries = [predictor.file_entry(frame, prediction) for frame, prediction in pairs]
            start = predictor.file_start(0, 0) if frames[0].index == 0 else b""
            additions[self._recipe_file(video.path)] = b"".join([start, *entries])
        if self._draws:
            piece = self._draw(video, pairs)
            additions[self._pieces_file(video.path)] = len(piece).to_bytes(_LENGTH_BYTES) + piece
        return additions

    def end_video(self, video: Video, num_frames: int, staging: StagedOutput) -> dict[str, bytes]:
        """Complete a video's files, and return what is left to append. After a kill, it may be called again."""
        predictor = self._predictor
        staged = staging.files
        row = (str(video.path), self._names[video.path], *video.size, round(video.fps, 6), num_frames)
        additions = {self._videos_table: csv_lines([(*row, " ".join(video.damage))])}
        if predictor.FILE:
            name = self._recipe_file(video.path)
            num_bytes = staging.size_of(name) - len(predictor.file_start(0, 0))
            with reporting_write_errors(staged / name), (staged / name).open("r+b") as file:
                file.write(predictor.file_start(num_frames, num_bytes))
                sync_file(file)
            additions[name] = predictor.FILE_END
        if self._draws:
            with atomic_write(staged / self._drawn_file(video.path)) as drawn:
                join_videos(_pieces_in(staged / self._pieces_file(video.path)), drawn)
        return additions

    def summary(self) -> str:
        """Return where the published results are."""
        folder = self.destination.folder
        rows = list(staged_rows(folder / self._videos_table))
        num_frames = sum(int(row[-2]) for row in rows)
        text = f"The predictions for {num_frames:,} frame(s) of {len(rows):,} video(s) are in {folder / self._table}"
        if own_files := [name for name in self.files[2:] if (folder / name).exists()]:
            more = ", ..." if len(own_files) > 2 else ""
            text += f", with {', '.join(own_files[:2])}{more} beside it"
        return text

    def damage(self) -> dict[str, str]:
        """Return what is wrong with each video, by the published table."""
        return {row[0]: row[-1] for row in staged_rows(self.destination.folder / self._videos_table)}

    def _draw(self, video: Video, pairs: Sequence[tuple[Frame, Any]]) -> bytes:
        """Return an MP4 of these frames alone, so that a resume needs no state of the encoder."""
        piece = io.BytesIO()
        with VideoWriter(piece, video) as writer:
            for frame, prediction in pairs:
                picture = self._predictor.draw(writer.picture(frame), writer.scale, prediction)
                writer.write(with_caption(picture, frame, self._predictor.caption(prediction)), frame.seconds)
        return piece.getvalue()

    def _files_of(self, path: Path) -> Iterator[str]:
        if self._predictor.FILE:
            yield self._recipe_file(path)
        if self._draws:
            yield self._drawn_file(path)

    def _recipe_file(self, path: Path) -> str:
        return f"{self._stem}-{self._names[path]}-{self._predictor.FILE}"

    def _drawn_file(self, path: Path) -> str:
        return f"{self._stem}-{self._names[path]}.mp4"

    def _pieces_file(self, path: Path) -> str:
        """A file that is named so is staged, and never published."""
        return f".{self._names[path]}.pieces{PARTIAL}"


def _pieces_in(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while length := int.from_bytes(file.read(_LENGTH_BYTES)):
            yield file.read(length)
