"""Reading the end of a video file, and writing clips with their settings inside."""

from __future__ import annotations

import io
import json
import os
import re
import struct
import threading
import warnings
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from PIL import Image

from vargen.data.images import MAX_PIXELS, read_image
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.files import user_path, write_bytes

if TYPE_CHECKING:
    from vargen.png import Settings

VideoSource = str | os.PathLike[str] | bytes | IO[bytes]

VIDEO_SUFFIXES = (".mp4", ".gif")
FRAME_RATE = 25
_BT709 = 1  # FFmpeg's number for these primaries, this transfer curve and this matrix
_HDR_CURVES = (16, 18)  # PQ and HLG
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_LOG_LEVEL = threading.Lock()
_ONE_FILE = {"protocol_whitelist": "none"}  # a playlist must not open other files or addresses


def load_av() -> Any:
    """PyAV, which is optional."""
    try:
        import av
    except ImportError as error:
        raise VargenError(
            "Video files need PyAV. In vargen's folder, run: pip install '.[video]'."
        ) from error
    return av


def last_frames(source: VideoSource, count: int) -> list[Image.Image]:
    """The last `count` frames of a video, as a player shows them: upright, in 8-bit RGB."""
    av, named = load_av(), isinstance(source, str | os.PathLike)
    what = f"the video {source!s}" if named else "the video"
    try:
        if isinstance(source, str | os.PathLike):
            with user_path(os.fspath(source)).open("rb") as file:
                frames = _decode(file, count, what)
        else:
            frames = _decode(
                io.BytesIO(source) if isinstance(source, bytes) else source, count, what
            )
    except VargenError:
        raise
    except av.FFmpegError as error:
        raise _damaged(what, error.strerror) from error
    except OSError as error:
        raise VargenError(f"Cannot read {what}: {error.strerror}. Check the path.") from error
    check_length(len(frames), count, what)
    return frames


def check_length(found: int, count: int, what: str) -> None:
    """Refuse a video of fewer than `count` frames."""
    if found < count:
        raise VargenError(
            f"Too short: {what} has {found} frame{'s' * (found != 1)}, and {count} are needed. "
            "Give a longer one, or continue from its last frame with num_input_frames=1 "
            "(--num-input-frames 1)."
        )


def _damaged(what: str, reason: object) -> VargenError:
    return VargenError(
        f"Cannot read {what}: it is damaged, or in no format that FFmpeg reads ({reason}). "
        "Save it again as an H.264 MP4 file."
    )


def _open(file: IO[bytes]) -> Any:
    return load_av().open(file, "r", container_options=_ONE_FILE, metadata_errors="replace")


def _decode(file: IO[bytes], count: int, what: str) -> list[Image.Image]:
    with _open(file) as container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise _damaged(what, "it has no stream of pictures")
        kept: deque[Any] = deque(maxlen=count)
        packets = 0
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise _damaged(what, "it ends within a frame")
            packets += packet.size > 0
            kept.extend(packet.decode())
        # An MP4 lists its frames. Those that were cut off must not pass for its end.
        if "mp4" in container.format.name and packets < stream.frames and _ends_early(stream, kept):
            raise _damaged(what, f"it ends after {packets} of its {stream.frames} frames")
        if not kept or any(frame.is_corrupt for frame in kept):
            raise _damaged(what, "its last frames cannot be decoded")
        if stream.codec_context.color_trc in _HDR_CURVES:
            message = f"The colours of {what} are HDR, and will look washed out. Convert it to SDR."
            warnings.warn(message, VargenWarning, stacklevel=3)
        aspect, borders = float(stream.sample_aspect_ratio or 1), _borders(container, stream)
        frames = [_as_shown(frame, aspect, borders, what) for frame in kept]
    if hasattr(file, "seekable") and file.seekable() and _is_cut_off(file):
        raise _damaged(what, "its end is cut off")
    return frames


def _borders(container: Any, stream: Any) -> tuple[int, ...]:
    """The pixels that a container crops off the left, top, right and bottom: its clean aperture."""
    logging = load_av().logging
    with _LOG_LEVEL:  # PyAV gives them only in FFmpeg's description, which passes through its log
        level, skipping = logging.get_level(), logging.get_skip_repeated()
        logging.set_level(logging.INFO)
        logging.set_skip_repeated(False)
        try:
            text = container.dumps_format()
        finally:
            logging.set_level(level)
            logging.set_skip_repeated(skipping)
    own = text.partition(f"  Stream #0:{stream.index}")[2].partition("  Stream #")[0]
    found = re.search(r"(?im)^ *Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", own)
    left, right, top, bottom = map(int, found.groups()) if found else (0, 0, 0, 0)
    return left, top, right, bottom


def _is_cut_off(file: IO[bytes]) -> bool:
    """FFmpeg takes the point where a Matroska, WebM or GIF file breaks off for its end."""
    file.seek(0)
    head = file.read(256)
    if head.startswith(b"GIF8"):
        try:
            image = Image.open(file, formats=["GIF"])
            image.seek(getattr(image, "n_frames", 1) - 1)
            image.load()
        except (OSError, EOFError, IndexError, ValueError, struct.error):
            return True
    elif head.startswith(_MATROSKA) and (rest := head.partition(_SEGMENT)[2]):
        # The segment's size follows. Leading zeros tell its width, and a live recording has all 1s.
        width = 9 - rest[0].bit_length()
        unknown = (1 << 7 * width) - 1
        size, start = int.from_bytes(rest[:width]) & unknown, len(head) - len(rest) + width
        return size != unknown and start + size > file.seek(0, os.SEEK_END)
    return False


def _ends_early(stream: Any, kept: Sequence[Any]) -> bool:
    """An edit list may leave frames out on purpose, but then it shortens the duration too."""
    if not kept or not stream.duration or kept[-1].pts is None:
        return True
    end = (stream.start_time or 0) + stream.duration
    return bool(kept[-1].pts + 2 * (kept[-1].duration or 1) <= end)


def _as_shown(frame: Any, pixel_aspect: float, borders: Sequence[int], what: str) -> Image.Image:
    left, top, right, bottom = *borders[:2], frame.width - borders[2], frame.height - borders[3]
    if left >= right or top >= bottom:
        raise _damaged(what, "its crop leaves no picture")
    size = (max(round((right - left) * pixel_aspect), 1), bottom - top)
    if size[0] * size[1] > MAX_PIXELS:
        raise VargenError(f"Cannot read {what}: a frame has over {MAX_PIXELS:,} pixels. Shrink it.")
    image = read_image(Image.fromarray(frame.to_ndarray(format="rgba")[top:bottom, left:right]))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        if a * d < b * c:  # it mirrors too, which `rotation` does not tell
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image.resize(size).rotate(frame.rotation, expand=True)


def save_video(
    frames: Sequence[Image.Image],
    path: Path | str,
    settings: Settings | None = None,
    overwrite: bool = False,
) -> None:
    """Write an MP4 or a GIF file atomically, with the settings as its comment.

    Raises:
        FileExistsError: If the file exists and `overwrite` is false.
    """
    path, encoded = Path(path), io.BytesIO()
    comment = "" if settings is None else json.dumps(settings.record())
    if video_suffix(path) == ".gif":  # Pillow fits a palette to each frame; FFmpeg's is fixed
        timing = {"duration": 1000 // FRAME_RATE, "loop": 0}
        frames[0].save(
            encoded, "GIF", save_all=True, append_images=frames[1:], comment=comment, **timing
        )
    else:
        _write_mp4(frames, encoded, comment)
    write_bytes(path, encoded.getvalue(), overwrite=overwrite)


def video_suffix(path: Path) -> str:
    """The one of `VIDEO_SUFFIXES` that a file's name asks for."""
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        raise VargenError(f"Cannot write a clip to {path}. End the name in .mp4 or .gif.")
    return path.suffix.lower()


def _write_mp4(frames: Sequence[Image.Image], file: IO[bytes], comment: str) -> None:
    av = load_av()
    with av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = comment
        stream = container.add_stream("h264", FRAME_RATE, options={"crf": "16"})
        codec = stream.codec_context
        (codec.width, codec.height), codec.pix_fmt = frames[0].size, "yuv420p"
        # Untagged, players would guess the matrix from the size.
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        for image in frames:
            frame = av.VideoFrame.from_image(image)
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
        container.mux(stream.encode())


def mp4_comment(path: Path | str) -> str | None:
    """An MP4 file's comment, which may be empty; None if it is another kind of file."""
    with Path(path).open("rb") as file:
        if file.read(8)[4:] != b"ftyp":
            return None
        file.seek(0)
        try:
            with _open(file) as container:
                return str(container.metadata.get("comment", ""))
        except load_av().FFmpegError as error:
            raise _damaged(f"the video {path}", error.strerror) from error
