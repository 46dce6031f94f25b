"""Video files, as cameras and editors save them and as vargen writes them."""

import struct
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from video_kit import centres, ramp, write_video

from vargen import VargenError
from vargen.video import last_frames, save_video

FRAMES = ramp(20)


def assert_ends_alike(path, error=8):
    assert np.abs(centres(last_frames(path, 9)) - centres(FRAMES[-9:])).max() <= error


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "options"),
    [
        ("a.mp4", "h264", "yuv420p", {}),
        ("streamed.mp4", "h264", "yuv420p", {"movflags": "frag_keyframe+empty_moov"}),
        ("ten bits.MOV", "h264", "yuv422p10le", {}),
        ("a.mkv", "ffv1", "bgr0", {}),
        ("é: 1.avi", "mjpeg", "yuvj420p", {}),
    ],
)
def test_the_last_frames_are_read(tmp_path, name, codec, pix_fmt, options):
    path = write_video(FRAMES, tmp_path / name, codec, pix_fmt, **options)
    assert_ends_alike(path)
    assert_ends_alike(path.read_bytes())


def test_a_video_is_turned_and_stretched_as_a_player_would(tmp_path):
    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    (wide,) = last_frames(write_video(FRAMES, tmp_path / "wide.mp4", prepare=stretch), 1)
    assert wide.size == (96, 32)
    # The matrix that a phone writes when it is held upright: a quarter turn clockwise.
    data = bytearray(write_video(FRAMES, tmp_path / "phone.mp4").read_bytes())
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = np.array([0, 65536, 0, -65536, 0], ">i4").tobytes()
    (upright,) = last_frames(bytes(data), 1)
    assert upright.size == (32, 48)
    assert upright.getpixel((29, 2))[2] > 200


@pytest.mark.parametrize(
    ("matrix", "mirror"),
    [([-1, 0, 0, 0, 1], np.fliplr), ([0, 1, 0, 1, 0], lambda x: x.swapaxes(0, 1))],
)
def test_a_front_cameras_video_is_mirrored(tmp_path, matrix, mirror):
    data = bytearray(write_video(FRAMES, tmp_path / "a.mp4").read_bytes())
    (stored,) = last_frames(bytes(data), 1)
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = (np.array(matrix) * 65536).astype(">i4").tobytes()
    assert np.array_equal(last_frames(bytes(data), 1)[0], mirror(np.asarray(stored)))


@pytest.mark.parametrize("name", ["a.mp4", "a.GIF"])
def test_a_written_clip_keeps_its_colours_and_rate_and_replaces_nothing(tmp_path, name):
    save_video(FRAMES, tmp_path / name)
    assert_ends_alike(tmp_path / name, error=4)
    with av.open(str(tmp_path / name)) as container:
        assert [frame.time for frame in container.decode()][-1] == pytest.approx(19 / 25)
    with pytest.raises(FileExistsError) as refusal:
        save_video(FRAMES, tmp_path / name)
    assert refusal.value.filename == str(tmp_path / name)  # and not its scratch file


def test_what_cannot_be_continued_is_named(tmp_path, monkeypatch):
    whole = write_video(FRAMES, tmp_path / "a.mp4", movflags="faststart")
    with av.open(str(whole)) as container:
        between_frames = [packet.pos for packet in container.demux()][15]
    data = whole.read_bytes()
    for damaged in (b"", b"<html></html>", data[:200], data[:-5], data[:between_frames]):
        with pytest.raises(VargenError, match="damaged"):
            last_frames(damaged, 9)
    with pytest.raises(VargenError, match="has 20 frames, and 25 are needed"):
        last_frames(whole, 25)
    for path in (tmp_path / "none.mp4", tmp_path):
        with pytest.raises(VargenError, match="Check the path"):
            last_frames(path, 9)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(VargenError, match=r"\.\[video\]"):
        last_frames(whole, 9)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [("a.mkv", "ffv1", "bgr0"), ("a.webm", "libvpx", "yuv420p"), ("a.gif", "gif", "rgb8")],
)
def test_a_download_that_broke_off_does_not_pass_for_a_shorter_clip(tmp_path, name, codec, pix_fmt):
    data = write_video(FRAMES, tmp_path / name, codec, pix_fmt).read_bytes()
    assert len(last_frames(data, 20)) == 20
    with pytest.raises(VargenError, match="cut off"):
        last_frames(data[: len(data) * 4 // 5], 1)


def test_a_live_recording_needs_no_size(tmp_path):
    assert_ends_alike(write_video(FRAMES, tmp_path / "a.mkv", "ffv1", "bgr0", live="1"))


def test_a_clean_aperture_crops_the_frames(tmp_path):
    data = bytearray(write_video(FRAMES, tmp_path / "a.mov").read_bytes())
    (stored,) = last_frames(bytes(data), 1)
    at = data.rindex(b"moov")  # the index lies after the frames, so no offset moves
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(parent, at)
        data[at - 4 : at] = (int.from_bytes(data[at - 4 : at]) + 40).to_bytes(4)
    at = data.index(b"avcC", at) - 4
    end = at + int.from_bytes(data[at : at + 4])
    # 32x20 pixels, whose centre lies 2 to the right of the frame's and 4 above it.
    data[end:end] = struct.pack(">I4s8i", 40, b"clap", 32, 1, 20, 1, 2, 1, -4, 1)
    assert np.array_equal(last_frames(bytes(data), 1)[0], stored.crop((10, 2, 42, 22)))
    assert av.logging.get_level() is None
