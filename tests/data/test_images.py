import io
import os
import struct
import warnings
import zlib
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, TiffImagePlugin

from vargen.data.image_files import find_images
from vargen.data.images import read_image
from vargen.utils.errors import VargenError, VargenWarning

RAMP = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (6, 1))


def saved(image, kind, **options):
    data = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        data, kind, **options
    )
    return data.getvalue()


def grey(source):
    image = read_image(source)
    assert image.mode == "RGB"
    return np.asarray(image)[..., 0]


def test_every_kind_of_source(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := saved(RAMP, "PNG"))
    for source in (path, str(path), data, io.BytesIO(data), Image.fromarray(RAMP)):
        assert np.array_equal(grey(source), RAMP)
    with pytest.raises(VargenError, match="not ndarray"):
        read_image(RAMP)
    with pytest.raises(VargenError, match=r"b\.png: No such file"):
        read_image(tmp_path / "b.png")


@pytest.mark.parametrize(
    ("samples", "kind"),
    [
        (RAMP / np.float32(255), "TIFF"),
        (RAMP.astype(np.float32), "TIFF"),
        (RAMP.astype(np.int32), "TIFF"),
        (RAMP.astype(np.uint16) * 257, "TIFF"),
        ((RAMP.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (RAMP.astype(np.uint16) * 257, "PNG"),
    ],
)
def test_wide_samples_are_scaled(samples, kind):
    assert np.array_equal(grey(saved(samples, kind)), RAMP)


def test_a_sixteen_bit_pgm_is_scaled():
    assert grey(b"P5 2 1 65535\n\x11\x11\xff\xff").tolist() == [[17, 255]]


@pytest.mark.parametrize("values", [[-1, 1], [0, 1.3], [0, 1000], [0, np.nan], [0, np.inf]])
def test_an_unknown_range_is_refused(values):
    with pytest.raises(VargenError, match="Cannot tell black and white"):
        read_image(saved(np.float32([values]), "TIFF"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(kind, orientation):
    exif, pixels = Image.Exif(), np.arange(6, dtype=np.uint8).reshape(2, 3)
    exif[0x0112] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(pixels, "PNG", exif=exif))))
    data = saved(pixels, kind, exif=exif, lossless=True)
    opened = Image.open(io.BytesIO(data))
    for source in (data, opened, opened, read_image(data)):
        assert np.array_equal(grey(source), expected)


def test_transparency_lies_on_white():
    wide = Image.fromarray(np.uint16([[9000, 257]]))
    wide.info["transparency"] = 9000
    palette = Image.fromarray(np.uint8([[0, 1]])).convert("P")
    for data in (
        saved(palette, "PNG", transparency=0),
        saved(palette, "GIF", transparency=0, optimize=False),
        saved(np.uint8([[[9, 0], [1, 255]]]), "PNG"),
        wide,
    ):
        assert grey(data).tolist() == [[255, 1]]


def test_bad_exif_does_not_cost_the_pixels():
    for data in (
        saved(RAMP, "PNG", exif=b"Exif\0\0no TIFF header"),
        saved(RAMP, "WEBP", exif=b"no TIFF header", lossless=True),
    ):
        assert np.array_equal(grey(data), RAMP)


def test_a_png_that_ends_in_zeros_is_refused():
    """A download that reserved its file's space and then stopped."""
    y, x = np.mgrid[:96, :128]
    data = saved(np.dstack([2 * x, 2 * y, x + y]).astype(np.uint8), "PNG")
    with pytest.raises(VargenError, match=r"mine: .*checksum"):
        read_image(data[: 2 * len(data) // 3].ljust(len(data), b"\0"), "mine")


def test_a_png_may_come_through_a_pipe():
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as file:
        file.write(saved(RAMP, "PNG"))
    with os.fdopen(reader, "rb") as file:
        assert np.array_equal(grey(file), RAMP)


def test_the_pixel_limit_comes_before_decoding():
    header = saved(np.zeros((300, 400), np.uint8), "PNG")[:60]
    with pytest.raises(VargenError, match=r"400x300.*1,000 pixels"):
        read_image(header, max_pixels=1000)
    with pytest.raises(VargenError, match=r"(?i)truncated"):
        read_image(header)


def test_postscript_is_never_run():
    with pytest.raises(VargenError, match="no format"):
        read_image(saved(RAMP, "EPS"))


@settings(max_examples=150)
@given(st.sampled_from(["PNG", "JPEG", "TIFF", "GIF", "BMP", "WEBP"]), st.data())
def test_a_damaged_file_gives_an_image_or_a_message(kind, data):
    damaged = bytearray(saved(RAMP, kind))
    for at in data.draw(st.lists(st.integers(0, len(damaged) - 1), max_size=3)):
        damaged[at] = data.draw(st.integers(0, 255))
    with warnings.catch_warnings(action="ignore"):
        try:
            assert read_image(bytes(damaged), "mine", max_pixels=10_000).mode == "RGB"
        except VargenError as error:
            assert "mine" in str(error)


def test_every_format_is_found_or_named(tmp_path):
    kinds = {"0.png": "PNG", "1.pgm": "PPM", "2.jpe": "JPEG", "3.TGA": "TGA", "4.pcx": "PCX"}
    for name, kind in (kinds | {"download": "JPEG", ".hidden.png": "PNG"}).items():
        (tmp_path / name).write_bytes(saved(RAMP, kind))
    for name in ("5.HEIC", "6.svg", "notes.txt", "LICENSE", "data.h5"):
        (tmp_path / name).write_text("other")
    with pytest.warns(VargenWarning, match=r"3 of.*: '5.HEIC', '6.svg', 'download'\. "):
        found = find_images(tmp_path)
    assert [path.name for path in found] == list(kinds)
    assert all(read_image(path).size == (16, 6) for path in found)


def wide_png(samples):
    """Pillow writes no colour of 16 bits."""

    def chunk(data):
        return (len(data) - 4).to_bytes(4) + data + zlib.crc32(data).to_bytes(4)

    header = struct.pack(">IIBBBBB", *samples.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


def wide_ppm(samples):
    return b"P6 %d %d 65535\n" % samples.shape[1::-1] + samples.astype(">u2").tobytes()


def tiff(order, tags, strips):
    """Pillow 10 cannot write the offsets of several strips."""
    sizes = list(map(len, strips))
    tags = tags | {273: list(accumulate([8, *sizes[:-1]])), 279: sizes}
    body, entries = b"".join(strips), b""
    for tag, value in sorted(tags.items()):
        values = np.array(value, order + "u4")
        place = value if values.size == 1 else 8 + len(body)
        entries += struct.pack(order + "HHII", tag, 4, values.size, *np.ravel(place))
        body += values.tobytes()
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(body))
    return header + body + struct.pack(order + "H", len(tags)) + entries + bytes(4)


def wide_tiff(samples, planar=False):
    planes = np.moveaxis(samples, 2, 0) if planar else samples[None]
    tags = {256: samples.shape[1], 257: len(samples), 258: (16,) * 3, 262: 2, 277: 3}
    return tiff("<", tags | {284: 1 + planar}, [plane.astype("<u2").tobytes() for plane in planes])


WIDE = np.dstack([RAMP] * 3).astype(np.uint16)


@pytest.mark.parametrize("write", [wide_png, wide_ppm, wide_tiff])
def test_wide_colour_is_scaled(write):
    assert np.array_equal(grey(write(WIDE * 257)), RAMP)


def test_wide_colour_in_planes_is_refused_and_not_garbled():
    with pytest.raises(VargenError, match="planes"):
        read_image(wide_tiff(WIDE * 257, planar=True))


def deflated_tiff(*planes, extra=2):
    """Big-endian, as Java's writers have it. A second plane is alpha, unless `extra` is 0."""
    count, kind = len(planes), planes[0].dtype
    tags = {256: RAMP.shape[1], 257: len(RAMP), 258: (8 * kind.itemsize,) * count, 259: 8, 262: 1}
    tags |= {277: count, 284: count, 339: (" uif".index(kind.kind),) * count}
    tags |= {338: extra} if count > 1 else {}
    return tiff(">", tags, [zlib.compress(plane.tobytes()) for plane in planes])


@pytest.mark.parametrize("kind", [">f4", ">i4", ">i2"])
def test_a_compressed_big_endian_tiff_is_refused_and_not_garbled(kind):
    with pytest.raises(VargenError, match="big-endian"):
        read_image(deflated_tiff(RAMP.astype(kind)))


def test_grey_with_alpha_in_a_plane_does_not_turn_white():
    with pytest.raises(VargenError, match="grey and alpha"):
        read_image(deflated_tiff(RAMP, np.full_like(RAMP, 255)))


@pytest.mark.parametrize("samples", [RAMP.astype(np.uint16) * 257, RAMP / np.float32(255)])
def test_a_wide_tiff_whose_zero_is_white(samples):
    assert np.array_equal(grey(saved(samples, "TIFF", tiffinfo={262: 0})), 255 - RAMP)


def test_a_tiffs_signed_bytes_are_refused_and_not_wrapped_around():
    signed = {"tiffinfo": {TiffImagePlugin.SAMPLEFORMAT: 2}}
    with pytest.raises(VargenError, match="signed bytes"):
        read_image(saved(RAMP, "TIFF", **signed))


def test_a_tiffs_colour_map_of_eight_bits_is_refused_and_not_black():
    image = Image.fromarray(RAMP).convert("P")
    image.putpalette([x for index in range(256) for x in (index, 255 - index, 7)])
    data = saved(image, "TIFF")
    wide = np.array(Image.open(io.BytesIO(data)).tag_v2[TiffImagePlugin.COLORMAP], "<u2")
    narrow = data.replace(wide.tobytes(), (wide >> 8).tobytes())
    assert read_image(data).tobytes() == image.convert("RGB").tobytes()
    with pytest.raises(VargenError, match="colour map"):
        read_image(narrow)
