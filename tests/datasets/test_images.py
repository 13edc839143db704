import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from featurestore.datasets import UnreadableImage, image_ref, limits, open_image
from featurestore.errors import InputError, StaleError
from tests.datasets.files import picture, write

RAMP = np.tile(np.linspace(0, 255, 48).astype(np.uint8), (32, 1))
GREY = Image.fromarray(RAMP)
COLOUR = Image.fromarray(np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2]))


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pixels(data):
    image = open_image(image_ref(write("picture.jpg", data)))
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF"])
def test_exif_orientation_6_is_turned_upright(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = pixels(encoded(COLOUR.transpose(Image.Transpose.ROTATE_90), format, exif=exif))
    assert np.abs(turned - np.asarray(COLOUR)).mean() <= 3 * (format == "JPEG")


@pytest.mark.parametrize(
    ("image", "format", "options", "reference"),
    [
        (GREY, "JPEG", {}, GREY),
        (COLOUR.quantize(), "PNG", {}, COLOUR.quantize()),
        (COLOUR.convert("CMYK"), "JPEG", {}, COLOUR),
        (Image.fromarray(RAMP.astype(np.uint16) * 257), "PNG", {}, GREY),
        (Image.fromarray(RAMP.astype(np.uint16) * 257), "TIFF", {}, GREY),
        (Image.fromarray(RAMP.astype(np.float32) / 255), "TIFF", {}, GREY),
        (COLOUR, "GIF", {"save_all": True, "append_images": [Image.new("RGB", COLOUR.size)]}, COLOUR),
        (COLOUR, "WEBP", {"quality": 95}, COLOUR),
        (COLOUR, "BMP", {}, COLOUR),
        (COLOUR, "PNG", {}, COLOUR),
    ],
)
def test_every_kind_is_close_to_its_rgb_copy(image, format, options, reference):
    assert np.abs(pixels(encoded(image, format, **options)) - np.asarray(reference.convert("RGB"))).mean() < 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_on_a_transparent_ground_stays_visible(mode):
    image = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    image.putpixel((1, 1), (0, 0, 0, 255))
    seen = pixels(encoded(image.convert(mode), "PNG"))
    assert (seen[1, 1] == 0).all() and (seen[0, 0] == 255).all()


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (499, 1)])
def test_tiny_and_thin_images_open(size):
    assert pixels(encoded(Image.new("RGB", size), "PNG")).shape == (size[1], size[0], 3)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (encoded(COLOUR.resize((400, 400)), "JPEG")[:3000], "damaged"),
        (b"<html>Not found</html>", "not an image"),
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
    ],
    ids=["half", "html", "empty", "postscript"],
)
def test_a_broken_image_gives_its_reason(data, reason):
    with pytest.raises(UnreadableImage, match=reason):
        pixels(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_without_decoding(side, monkeypatch):
    small = picture(0)
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(UnreadableImage, match="over the limit of 150,000,000 pixels"):
        pixels(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])


def test_importing_us_leaves_pillow_alone():
    program = """
import warnings
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
from featurestore.datasets import open_image, read_dataset
assert Image.MAX_IMAGE_PIXELS == limit
assert not [rule for rule in warnings.filters if rule[2] is Image.DecompressionBombWarning]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_our_pixel_limit_holds_with_pillows_turned_off(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 63)
    with pytest.raises(UnreadableImage, match="over the limit of 63 pixels"):
        pixels(picture(0))


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("setting", "limit"), [(20, 40), (50, 50)])
def test_a_stricter_limit_of_the_host_program_is_obeyed_and_named(monkeypatch, setting, limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", setting)
    with pytest.raises(UnreadableImage, match=f"limit of {limit} pixels that this program has set"):
        pixels(picture(0))


def test_heic_is_named_as_the_reason():
    with pytest.raises(UnreadableImage, match="HEIC can't be read"):
        open_image(image_ref(write("photo.HEIC", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")))


def test_bytes_that_changed_since_planning_are_never_decoded():
    ref = image_ref(path := write("a.png", picture(0)))
    write(path, picture(1))
    with pytest.raises(StaleError, match="changed or went missing"):
        open_image(ref)
    path.unlink()
    with pytest.raises(StaleError):
        open_image(ref)
    with pytest.raises(InputError, match="no readable file"):
        image_ref(path)
