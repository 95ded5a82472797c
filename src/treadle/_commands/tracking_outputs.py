"""The files that `treadle track` writes for one video, and the progress from which a killed command resumes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle._run import outputs
from treadle._run.files import (
    atomic_write,
    read_optional_json,
    reporting_write_errors,
    sync_file,
    to_json,
    write_atomically,
)
from treadle._run.reading import read_bytes
from treadle._run.staging import StagedOutput
from treadle._tracking import deeplabcut, pictures, sleap, table
from treadle._tracking.table import Skeleton, TableFrame
from treadle._tracking.tracker import Tracker
from treadle._vision.video.reading import Video
from treadle.errors import SettingError


class Summary(NamedTuple):
    """The content of `NAME-tracks.json`."""

    source: str
    """The video, or else the file of detections."""
    identity: str
    """A hash of all that the files depend on."""
    frames: int
    tracks: int
    fps: float | None
    damage: Sequence[str]


class TrackFiles:
    """One video's output. The table and the MOT file grow as it is tracked, and the others are made from the table.

    Args:
        folder: The command's `--out`.
        name: What the files' names begin with.
        source: The video's file or folder, or else the file of detections.
        video: None if there is only a file of detections.
        skeleton: That of the subjects.
        draws: Whether to write a video of the results.
    """

    def __init__(
        self, folder: Path, name: str, source: Path, video: Video | None, skeleton: Skeleton, *, draws: bool
    ) -> None:
        self.name = name
        self.source = source
        self.video = video
        self._skeleton = skeleton
        self._draws = draws
        self._stem = f"{name}-tracks"
        self.staging = StagedOutput(folder, self._stem)
        self.table = f"{self._stem}.csv"
        self._summary = f"{self._stem}.json"
        self._sleap = f"{self._stem}.slp"
        self._drawn = f"{self._stem}.mp4"
        self._mot = f"{name}-mot.txt"
        self._deeplabcut = f"{name}-deeplabcut.csv"
        self.names = [self.table, self._summary, self._mot, self._deeplabcut]
        if video:
            self.names += [self._sleap, self._drawn] if draws else [self._sleap]

    def require_room(self) -> None:
        """Raise `SettingError` if the files' names are taken: by the user's, or by the tracks of another video."""
        self.staging.require_room(self.names)
        folder = self.staging.folder
        other = read_optional_json(folder / self._summary).get("source", "")
        if other and Path(other).exists() and not self.source.samefile(other):
            raise SettingError(
                f"{folder / self.table} has the tracks of {other}, and those of {self.source} would replace them. "
                "Name another --out, or both in one command."
            )

    def is_published(self, identity: str) -> bool:
        """Return whether an earlier command has made these very files, and all of them are still there."""
        folder = self.staging.folder
        recorded = list(outputs.read_record(outputs.record_path(folder, self._stem)))
        if not recorded or any(outputs.file_hash(folder, name) != sha256 for name, sha256 in recorded):
            return False
        return read_optional_json(folder / self._summary).get("identity") == identity

    def published_summary(self) -> Summary:
        return Summary(**read_optional_json(self.staging.folder / self._summary))

    def published_frames(self) -> Iterator[TableFrame]:
        return table.read_frames(self.staging.folder / self.table)

    def save(self, table_lines: bytes, mot_lines: bytes, num_frames: int, tracker: Tracker) -> None:
        """Append some frames. The tracker's state for the frames before them is kept until they are safe."""
        previous_state = self._state_file(self.staging.samples_done)
        write_atomically(self._state_file(num_frames), tracker.state(), durable=True)
        self.staging.append({self.table: table_lines, self._mot: mot_lines}, num_frames)
        previous_state.unlink(missing_ok=True)

    def saved_state(self) -> bytes:
        return read_bytes(self._state_file(self.staging.samples_done))

    def finish(self, identity: str, num_tracks: int) -> None:
        """Write the files that need all frames. After a kill, it may be called again."""
        staged = self.staging.files
        num_frames = self.staging.samples_done
        video = self.video

        def frames() -> Iterator[TableFrame]:
            return table.read_frames(staged / self.table)

        if num_tracks <= deeplabcut.MAX_TRACKS:
            with atomic_write(staged / self._deeplabcut) as file:
                deeplabcut.write(file, table.with_empty_frames(frames(), num_frames), num_tracks, self._skeleton.joints)
        if video:
            with reporting_write_errors(staged / self._sleap), (staged / self._sleap).open("w+b") as file:
                sleap.write(file, frames(), num_tracks, self._skeleton, video)
                sync_file(file)
        if video and self._draws:
            with atomic_write(staged / self._drawn) as file:
                pictures.write_video(file, video, table.with_empty_frames(frames(), num_frames), self._skeleton)
        fps, damage = (video.fps, video.damage) if video else (None, [])
        summary = Summary(str(self.source.absolute()), identity, num_frames, num_tracks, fps, damage)
        write_atomically(staged / self._summary, to_json(summary._asdict(), indent=2).encode(), durable=True)

    def _state_file(self, num_frames: int) -> Path:
        return self.staging.path / f"tracker-{num_frames}"
