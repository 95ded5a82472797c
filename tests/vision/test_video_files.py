"""Reading and writing videos: frame numbers, times, rotation, colour, damage, and what is never opened."""

import io
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.photos import RGB_FACTS
from support.videos import cut_short, noisy, number_of, numbered, with_display_matrix, write_lossless, write_video

from treadle._recipes.image.manifest import file_stamps
from treadle._vision.own_type_readers import PillowPhotoDecoder
from treadle._vision.video import containers, frame_paths, seeking
from treadle._vision.video.frame_paths import crop_path
from treadle._vision.video.writing import VideoWriter, join_videos
from treadle.errors import DataError, SettingError, TreadleWarning
from treadle.vision import ImageCache, ImageDecoder, Sample, learn_bands
from treadle.vision.decoding import read_bands, upright_size
from treadle.vision.video import Video, frame_path

B_FRAMES = {"x264-params": "keyint=20:min-keyint=20:scenecut=0:bframes=3:b-adapt=0"}
OPEN_GOP = {"x264-params": B_FRAMES["x264-params"] + ":open-gop=1"}
INDEX_FIRST = {"movflags": "faststart"}
FORMATS = [
    ("a.mp4", "libx264", B_FRAMES),
    ("a.mov", "libx264", OPEN_GOP),
    ("a.mkv", "libx264", OPEN_GOP),
    ("a.avi", "libx264", B_FRAMES),
    ("a.avi", "mpeg4", {"bf": "2"}),
    ("a.ts", "libx264", B_FRAMES),
    ("a.h264", "libx264", B_FRAMES),
    ("a.mpg", "mpeg2video", {"bf": "2"}),
    ("a.wmv", "wmv2", {}),
    ("a.flv", "libx264", B_FRAMES),
    ("a.webm", "libvpx-vp9", {"deadline": "realtime", "g": "20"}),
]


def numbers(video, **options):
    return [number_of(frame.pixels) for frame in video.frames(**options)]


@pytest.mark.parametrize(("name", "codec", "options"), FORMATS)
def test_reported_fault_6_frame_n_is_the_nth_decoded_in_any_order(name, codec, options):
    path = write_video(name, 70, codec=codec, options=options)
    video = Video(path)
    frames = list(video.frames())
    assert [(frame.index, number_of(frame.pixels)) for frame in frames] == [(n, n) for n in range(70)]
    assert [frame.seconds for frame in frames] == pytest.approx([n / 25 for n in range(70)])
    assert (video.size, video.fps, video.damage) == ((64, 48), 25, [])
    assert numbers(video, start=41, every=10) == [50, 60]
    for number in np.random.default_rng(0).permutation(70)[:30]:
        assert np.array_equal(read_bands(frame_path(path, number)), frames[number].pixels)


@pytest.mark.filterwarnings("ignore:.* is damaged near frame")
@pytest.mark.parametrize(("name", "container"), [("a.mp4", INDEX_FIRST), ("a.mkv", {}), ("a.avi", {})])
def test_reported_fault_6_a_header_that_overstates_the_length_is_reported(name, container):
    path = write_video(name, noisy(60), options={"bf": "0"}, container=container)
    cut_short(path, 0.6)
    video = Video(path)
    found = numbers(video)
    assert 15 < len(found) < 45
    assert found[:-1] == list(range(len(found) - 1))
    assert f"ends after {len(found)} frames" in video.damage[-1]
    assert "header says 2.40 s" in video.damage[-1]
    with pytest.raises(DataError, match="ends before frame 59"):
        read_bands(frame_path(path, 59))
    assert number_of(read_bands(frame_path(path, 3))) == 3


def test_reported_fault_6_frames_after_damage_are_kept_and_keep_their_times():
    path = write_video("a.mp4", noisy(80), options=B_FRAMES)
    with av.open(str(path)) as file:
        packet = list(file.demux())[30]
    content = bytearray(path.read_bytes())
    content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    video = Video(path)
    frames = list(video.frames())
    assert [frame.index for frame in frames] == list(range(79))
    assert [(number_of(f.pixels), round(f.seconds * 25)) for f in frames[-40:]] == [(n, n) for n in range(40, 80)]
    assert "damaged near frame 2" in video.damage[0]
    with pytest.warns(TreadleWarning, match="later labels may belong to other frames"):
        read_bands(frame_path(path, 70))
    for number in (78, 45, 35, 21, 60):
        assert np.array_equal(read_bands(frame_path(path, number)), frames[number].pixels)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"), [("a.mkv", "mjpeg", "yuvj420p"), ("a.webm", "libvpx", "yuv420p")]
)
def test_frames_that_matroska_s_reader_skips_are_reported(name, codec, pixel_format):
    video = Video(write_video(name, noisy(80), codec=codec, pixel_format=pixel_format, options={"g": "5"}))
    content = bytearray(video.path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 3000] = bytes(3000)
    video.path.write_bytes(content)
    assert len(numbers(video)) < 80
    assert "damaged near frame" in video.damage[0]


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "sound_codec"),
    [
        ("a.wmv", "wmv2", "yuv420p", "wmav2"),
        ("a.mkv", "libx264", "yuv420p", "pcm_s16le"),
        ("a.webm", "libvpx-vp9", "yuva420p", "libopus"),
    ],
)
def test_longer_sound_and_an_alpha_channel_are_no_damage(name, codec, pixel_format, sound_codec):
    with av.open(name, "w") as file:
        stream = file.add_stream(codec, 25, width=64, height=48, pix_fmt=pixel_format)
        sound_stream = file.add_stream(sound_codec, 48000, layout="mono", bit_rate=64000)
        for pixels in np.random.default_rng(0).integers(0, 256, (3, 48, 64, 4), np.uint8):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 48000), np.float32), "fltp", "mono")
        sound.sample_rate = 48000
        sound.pts = 0
        file.mux([*stream.encode(None), *sound_stream.encode(sound), *sound_stream.encode(None)])
    video = Video(Path(name))
    assert (len(numbers(video)), video.damage) == (3, [])


@pytest.fixture
def decoded(monkeypatch):
    """The numbers of the frames that are decoded, but for a key frame that a seek lands on."""
    found = []
    note = seeking.FrameSeeker._note
    monkeypatch.setattr(seeking.FrameSeeker, "_note", lambda *args: (found.append(args[1]), note(*args)))
    return found


@pytest.mark.parametrize("is_forked", [False, True])
@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_a_jump_backwards_decodes_only_from_the_key_frame_before_it(decoded, name, is_forked):
    path = write_video(name, 200, options=B_FRAMES)
    read_bands(frame_path(path, 199))
    decoded.clear()
    if is_forked:
        frame_paths._readers.reset()
    assert [number_of(read_bands(frame_path(path, number))) for number in (143, 144, 182)] == [143, 144, 182]
    assert decoded == [141, 142, 143, 144, 181, 182]


def test_frames_that_threads_ask_for_out_of_order_are_decoded_once(decoded):
    path = write_video("a.h264", 64)
    order = np.arange(64).reshape(-1, 8)[:, ::-1].ravel().tolist()
    assert [number_of(read_bands(frame_path(path, number))) for number in order] == order
    assert decoded == list(range(64))


@pytest.mark.filterwarnings("ignore:.* is damaged near frame")
def test_joined_recordings_go_on_in_time_and_keep_the_first_size():
    first = write_video("1.ts", 45, options=B_FRAMES)
    second = write_video("2.ts", [numbered(number, (128, 96)) for number in range(45, 90)], options=B_FRAMES)
    path = Path("joined.ts")
    path.write_bytes(first.read_bytes() + second.read_bytes())
    video = Video(path)
    frames = list(video.frames())
    assert [(number_of(frame.pixels), frame.pixels.shape) for frame in frames] == [(n, (48, 64, 3)) for n in range(90)]
    assert [frame.seconds for frame in frames] == pytest.approx([n / 25 for n in range(90)])
    assert "size changes at frame 45" in video.damage[-1]
    assert [number_of(read_bands(frame_path(path, n))) for n in (89, 66, 22, 70)] == [89, 66, 22, 70]


@pytest.mark.parametrize(("name", "first"), [("a.mp4", 500), ("a.mkv", 500), ("a.avi", 0)])
def test_times_are_the_true_ones_at_a_variable_rate(name, first):
    times = [0, 33, 34, 400, 9400, 9433]
    video = Video(write_video(name, 6, times=[first + time for time in times], options={"bf": "0"}))
    assert [frame.seconds for frame in video.frames()] == pytest.approx([time / 1000 for time in times])
    assert video.damage == []


def test_a_repeated_timestamp_does_not_shift_the_later_ones():
    video = Video(write_video("a.mkv", 5, codec="mjpeg", pixel_format="yuvj420p", times=[0, 40, 81, 120, 160]))
    content = video.path.read_bytes()
    block_header = b"\x81\x00\x51\x80"  # track 1, at 81 ms, a key frame
    assert content.count(block_header) == 1
    video.path.write_bytes(content.replace(block_header, b"\x81\x00\x28\x80"))
    assert [frame.seconds for frame in video.frames()] == pytest.approx([0, 0.04, 0.0404, 0.12, 0.16])


@pytest.mark.parametrize(
    ("matrix", "as_stored"),
    [
        ((0, 1, -1, 0), lambda pixels: np.rot90(pixels)),
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
        ((0, -1, 1, 0), lambda pixels: np.rot90(pixels, -1)),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda pixels: pixels.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1)),
    ],
)
def test_reported_fault_7_rotation_is_applied_once_everywhere(matrix, as_stored):
    upright = numbered(5)
    path = with_display_matrix(write_lossless("phone.mov", [as_stored(upright)] * 2), *matrix)
    video = Video(path)
    assert video.size == upright_size(frame_path(path, 1)) == (64, 48)
    assert all(np.array_equal(frame.pixels, upright) for frame in video.frames())
    assert np.array_equal(ImageDecoder(RGB_FACTS)(frame_path(path, 1)), upright)
    a, b, c, d = matrix
    if a * d - b * c > 0:  # OpenCV turns, but does not mirror
        assert np.array_equal(cv2.VideoCapture(str(path)).read()[1][..., ::-1], upright)

    with Path("drawn.mp4").open("wb") as file, VideoWriter(file, video) as writer:
        for frame in video.frames():
            writer.write(writer.picture(frame), frame.seconds)
    shown = cv2.resize(cv2.VideoCapture("drawn.mp4").read()[1][..., ::-1], (64, 48), interpolation=cv2.INTER_AREA)
    assert number_of(shown) == 5
    assert np.abs(shown[40, [8, 56]].astype(int) - upright[40, [8, 56]]).max() < 20


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize(("matrix", "levels"), [(1, 1), (1, 2), (6, 1), (6, 2)])
def test_colours_follow_the_stated_matrix_and_range(matrix, levels, pixel_format):
    def setup(stream):
        stream.codec_context.colorspace = matrix
        stream.codec_context.color_range = levels

    colour = (220, 30, 60)
    path = write_video("a.mp4", [np.full((48, 64, 3), colour, np.uint8)], pixel_format=pixel_format, setup=setup)
    red_weight, blue_weight = (0.2126, 0.0722) if matrix == 1 else (0.299, 0.114)
    luma = np.dot(colour, [red_weight, 1 - red_weight - blue_weight, blue_weight])
    with av.open(str(path)) as file:
        plane = bytes(next(file.decode(video=0)).planes[0])
    stored = plane[0] if pixel_format == "yuv420p" else int.from_bytes(plane[:2], "little") / 4
    assert stored == pytest.approx(luma if levels == 2 else 16 + luma * 219 / 255, abs=1.5)
    assert np.abs(next(Video(path).frames()).pixels.astype(int) - colour).max() <= 4


def test_frame_paths_are_read_like_image_files_and_a_new_video_is_noticed():
    path = write_lossless("a.mp4", 30)
    frame = frame_path(path, 7)
    facts = learn_bands([frame])
    assert (facts["bands"], facts["value_type"]) == (3, "uint8")
    assert np.array_equal(ImageDecoder({"bands": 3, "ranges": None})(frame), numbered(7))
    assert np.array_equal(PillowPhotoDecoder(48)(frame), numbered(7))
    assert np.array_equal(read_bands(crop_path(frame, (-3, 10.5, 20.2, 99))), numbered(7)[10:, :21])
    assert upright_size(crop_path(frame, (70, 5, 80, 5))) == (1, 1)

    cache = ImageCache(0, 10, Path("cache"))
    decoder = ImageDecoder(facts)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda number: number_of(cache.get(frame_path(path, number), decoder)), range(30))
    assert list(found) == list(range(30))
    stamps = file_stamps([Sample("a", frame)])
    write_lossless(path, [numbered(99)] * 9)
    assert number_of(cache.get(frame, decoder)) == 99
    assert file_stamps([Sample("a", frame)]) != stamps


class NumbersOfFrames(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return number_of(read_bands(frame_path(Path("a.mp4"), index)))


@pytest.mark.slow
def test_forked_workers_do_not_share_a_position_in_the_file():
    write_video("a.mp4", noisy(60), options={"qp": "0"})
    dataset = NumbersOfFrames()
    assert dataset[0] == 0
    assert list(torch.utils.data.DataLoader(dataset, None, num_workers=2)) == list(range(60))
    assert dataset[59] == 59


def test_written_pieces_join_with_the_source_s_times_colours_and_shape_of_pixels():
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    times = [0, 33, 40, 400, 1400, 1433, 1500]
    pictures = [numbered(number, (640, 361)) for number in range(7)]
    source = Video(write_lossless("a.mp4", pictures, times=times, setup=setup))
    frames = list(source.frames())
    pieces = []
    for part in (frames[:3], frames[3:4], frames[4:]):
        pieces.append(io.BytesIO())
        with VideoWriter(pieces[-1], source) as writer:
            for frame in part:
                writer.write(writer.picture(frame), frame.seconds)
    with Path("joined.mp4").open("wb") as file:
        join_videos([piece.getvalue() for piece in pieces], file)
    joined = Video(Path("joined.mp4"))
    assert [(number_of(f.pixels), round(f.seconds * 1000)) for f in joined.frames()] == list(enumerate(times))
    assert (joined.size, joined.pixel_aspect, joined.damage) == ((640, 362), Fraction(4, 3), [])
    assert np.abs(next(joined.frames()).pixels[300, [9, 600]].astype(int) - pictures[0][300, [9, 600]]).max() <= 4
    with av.open("joined.mp4") as file:
        assert (file.streams[0].codec_context.name, file.streams[0].format.name) == ("h264", "yuv420p")


def test_a_video_is_not_written_through_a_buffer_where_a_signal_would_be_lost():
    class Interrupted(io.BufferedWriter):
        def write(self, content):
            raise KeyboardInterrupt

    source = Video(write_video("a.mp4", 2))
    with Interrupted(io.FileIO("drawn.mp4", "w")) as file, VideoWriter(file, source) as writer:
        for frame in source.frames():
            writer.write(frame.pixels, frame.seconds)
    assert numbers(Video(Path("drawn.mp4"))) == [0, 1]


def test_a_playlist_or_an_address_is_never_followed():
    write_video("real.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/real.ts"
        playlists = [
            "ffconcat version 1.0\nfile real.ts\n",
            *(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{entry}\n#EXT-X-ENDLIST\n" for entry in ("real.ts", url)),
        ]
        for playlist in playlists:
            Path("list.mp4").write_text(playlist)
            with pytest.raises(DataError, match=r"list\.mp4 is not a video"):
                Video(Path("list.mp4"))
        for name in (url, "concat:real.ts|real.ts", "real%d.ts"):
            with pytest.raises(DataError, match="does not exist"):
                Video(Path(name))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert numbers(Video(Path("real.ts").rename("pipe:%d.ts"))) == list(range(20))


def test_what_is_no_usable_video_is_refused_with_the_cause(monkeypatch):
    cut_short(write_video("unfinished.mp4", noisy(20)), 0.5)
    Path("empty.mp4").touch()
    os.mkfifo("pipe.mp4")
    with av.open("sound.mp4", "w") as file:
        stream = file.add_stream("aac", 8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        sound.sample_rate = 8000
        file.mux([*stream.encode(sound), *stream.encode(None)])
    causes = {"unfinished": "was cut off", "empty": "not a video", "pipe": "not a file", "sound": "no video stream"}
    for name, cause in causes.items():
        with pytest.raises(DataError, match=f"{name}.mp4 .*{cause}"):
            Video(Path(f"{name}.mp4"))
    path = write_video("a.mp4")
    monkeypatch.setattr(containers, "MAX_FRAME_PIXELS", 1000)
    with pytest.raises(DataError, match="over 1,000 pixels"):
        Video(path)
    monkeypatch.setattr(containers, "find_spec", lambda name: None)
    with pytest.raises(SettingError, match=r"pip install 'treadle\[video\]'"):
        Video(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_any_damage_ends_in_frames_or_in_an_error_that_names_the_file(name):
    path = write_video(name, 6, options=B_FRAMES)
    content = path.read_bytes()
    positions = st.integers(0, len(content) - 1)

    @settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 30)), suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(positions, st.binary(min_size=1, max_size=4)), max_size=6), st.none() | positions)
    def read_damaged(changes, length):
        damaged = bytearray(content)
        for position, value in changes:
            damaged[position : position + len(value)] = value
        path.write_bytes(damaged[:length])
        try:
            video = Video(path)
            frames = list(video.frames())
        except DataError as error:
            assert name in str(error)
        else:
            assert {frame.pixels.shape for frame in frames} == {(*video.size[::-1], 3)}
            assert (np.diff([frame.seconds for frame in frames]) > 0).all()
            with VideoWriter(io.BytesIO(), video) as writer:
                for frame in frames[-2:]:
                    writer.write(writer.picture(frame), frame.seconds)

    read_damaged()
