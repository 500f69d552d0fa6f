import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data_files import STAND_INS, encoded, noise, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from shoehorn.convert import DataError, read_picture
from shoehorn.convert._pictures.decoding import check_picture

RGB, GREY = noise(6, 8, 3), noise(6, 8)
GREY_AS_RGB = np.dstack([GREY] * 3)
OPAQUE = np.full((6, 8), 255, np.uint8)
DEEP = GREY.astype(np.uint16) * 257


def with_palette():
    picture = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    picture.putpalette(RGB.tobytes())
    return picture


def png(width, height, depth=8, rows=b""):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + struct.pack(">2I5B", width, height, depth, 2, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


FORMS = {
    "PNG": (encoded(RGB), RGB),
    "BMP": (encoded(RGB, "BMP"), RGB),
    "WebP": (encoded(RGB, "WEBP", lossless=True), RGB),
    "grey": (encoded(GREY), GREY_AS_RGB),
    "grey and alpha": (encoded(np.dstack([GREY, OPAQUE])), GREY_AS_RGB),
    "palette": (encoded(with_palette()), RGB),
    "GIF": (encoded(with_palette(), "GIF"), RGB),
    "RGBA": (encoded(np.dstack([RGB, OPAQUE])), RGB),
    "CMYK": (encoded(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB),
    "16-bit grey": (encoded(DEEP), GREY_AS_RGB),
    "16-bit big-endian TIFF": (encoded(DEEP.astype(">u2"), "TIFF"), GREY_AS_RGB),
    "16-bit PGM": (b"P5 8 6 65535\n" + DEEP.astype(">u2").tobytes(), GREY_AS_RGB),
    "16-bit RGB": (png(8, 6, 16, b"".join(b"\0" + row.repeat(2).tobytes() for row in RGB)), RGB),
    "broken EXIF": (encoded(RGB, exif=b"Exif\0\0not a TIFF"), RGB),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_pixels_of_the_clean_one(tmp_path, form):
    content, pixels = FORMS[form]
    path, clean = write(tmp_path / "a.JPEG", content), write(tmp_path / "b.png", encoded(pixels))
    np.testing.assert_array_equal(read_picture(path, (3, 6, 8)), pixels.transpose(2, 0, 1))
    for shape in ((3, 4, 5), (1, 9, 3)):
        result = read_picture(path, shape)
        assert (result.shape, result.dtype) == (shape, np.uint8)
        np.testing.assert_array_equal(result, read_picture(clean, shape))


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_keeps_its_colour(tmp_path, mode):
    picture = Image.new("RGB", (16, 16), (200, 40, 90)).convert(mode)
    path = write(tmp_path / "a.jpg", encoded(picture, "JPEG", quality=95))
    np.testing.assert_allclose(read_picture(path, (3, 1, 1)).ravel(), [200, 40, 90], atol=2)
    np.testing.assert_allclose(read_picture(path, (1, 1, 1)).ravel(), [94], atol=2)


UPRIGHT = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: np.rot90,
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_exif_turns_a_picture_upright(tmp_path, kind):
    stored = read_picture(write(tmp_path / "plain", encoded(RGB, kind)), (3, 6, 8))
    for orientation, turn in UPRIGHT.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        path = write(tmp_path / "turned", encoded(RGB, kind, exif=exif))
        expected = turn(stored.transpose(1, 2, 0)).transpose(2, 0, 1)
        np.testing.assert_array_equal(read_picture(path, expected.shape), expected)


def test_what_is_transparent_becomes_white(tmp_path):
    path = write(
        tmp_path / "a", encoded(np.uint8([[[9, 9, 9, 0], [0, 0, 0, 128], [9, 9, 9, 255]]]))
    )
    assert read_picture(path, (1, 1, 3)).ravel().tolist() == [255, 127, 9]


def test_threads_leave_the_warning_filters_as_they_were(tmp_path):
    path, before = write(tmp_path / "a", encoded(noise(99, 99, 3))), list(warnings.filters)
    with ThreadPoolExecutor(4) as threads:
        assert len(list(threads.map(read_picture, [path] * 100, [(3, 9, 9)] * 100))) == 100
    assert warnings.filters == before


REFUSED = [
    *STAND_INS.items(),
    ("cut short", encoded(noise(64, 64, 3), "JPEG")[:-400]),
    ("none of JPEG", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n"),
    ("floating-point", encoded(GREY.astype(np.float32), "TIFF")),
    # These have no pixels, so only their headers can be what is refused.
    ("12,000 pixels wide", png(12_000, 11_000)),
    ("70,000 high", png(1, 70_000)),
    ("too many pixels", png(60_000, 60_000)),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("cause", "content"), REFUSED, ids=[cause for cause, _ in REFUSED])
def test_a_bad_picture_is_named(tmp_path, cause, content):
    with pytest.raises(DataError, match=rf"(?s)photo\.jpg.*{cause}"):
        read_picture(write(tmp_path / "photo.jpg", content), (3, 4, 4))


@pytest.mark.parametrize("shape", [(2, 4, 4), (3, 0, 4), (3, 4, 4097)])
def test_a_shape_past_the_limits_is_refused(tmp_path, shape):
    with pytest.raises(DataError, match=r"a\.png"):
        read_picture(write(tmp_path / "a.png", encoded(RGB)), shape)


@given(
    content=st.sampled_from([encoded(RGB, kind) for kind in ("JPEG", "PNG", "GIF", "WEBP")]),
    place=st.floats(0, 0.999),
    patch=st.binary(max_size=3),
    cut=st.booleans(),
)
def test_any_damage_gives_pixels_or_names_the_file(tmp_path, content, place, patch, cut):
    at = int(place * len(content))
    path = write(
        tmp_path / "a.jpg", content[:at] + (patch + content[at + len(patch) :]) * (not cut)
    )
    try:
        outcome = read_picture(path, (3, 2, 2)).shape == (3, 2, 2)
    except DataError as error:
        outcome = str(path) in str(error)
    assert outcome


@given(
    content=st.sampled_from(
        [encoded(noise(40, 48, 3), kind) for kind in ("JPEG", "PNG", "BMP", "TIFF", "WEBP")]
        + [encoded(noise(40, 48, 3), "JPEG", progressive=True)] * 2
    ),
    place=st.floats(0, 1),
    patch=st.none() | st.binary(max_size=3),
)
def test_the_quick_check_passes_just_what_can_be_read(tmp_path, content, place, patch):
    at = int(place * len(content))
    rest = b"" if patch is None else patch + content[at + len(patch) :]
    path, errors = write(tmp_path / "a.jpg", content[:at] + rest), []
    for read in (check_picture, lambda path: read_picture(path, (3, 2, 2))):
        try:
            read(path)
        except DataError as error:
            errors.append(type(error))
    assert errors in ([], errors[:1] * 2)
