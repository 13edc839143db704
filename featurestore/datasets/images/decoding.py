"""From an image's bytes to upright RGB pixels."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from xxhash import xxh3_128_digest

from featurestore.datasets import limits
from featurestore.datasets.cells import ImageRef, UnreadableImage, is_s3
from featurestore.datasets.images.files import file_digests
from featurestore.datasets.images.s3 import object_digests, read_object
from featurestore.errors import InputError, StaleError, reason_of

# Not every format that Pillow knows: for some, such as EPS, it runs another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def image_ref(path: str | os.PathLike[str]) -> ImageRef:
    """A reference to the image at a path or s3:// URL, as it is now."""
    location = str(path) if is_s3(str(path)) else str(Path(path).expanduser().absolute())
    digests_of = object_digests if is_s3(location) else file_digests
    [digest] = digests_of([location])
    if digest is None:
        raise InputError(f"There is no readable file at {path}. Check the path.")
    return ImageRef(digest, location)


def lossless_bytes(image: Image.Image, compress: bool = False) -> bytes:
    """An image as a file's bytes, so that it is decoded by the same rules as one."""
    upright = ImageOps.exif_transpose(image)
    file = io.BytesIO()
    if upright.mode.startswith(("I", "F")):
        upright.save(file, "TIFF")
    else:
        plain = upright if upright.mode in _PNG_MODES else upright.convert("RGBA")
        plain.save(file, "PNG", compress_level=int(compress))
    return file.getvalue()


def open_image(ref: ImageRef) -> Image.Image:
    """The picture as a person sees it: upright, RGB, transparent parts on white, the first frame of an animation."""
    data = _read(ref.location) if ref.data is None else ref.data
    if data is None or xxh3_128_digest(data) != ref.digest:
        raise StaleError(
            f"The image {ref.location} changed or went missing since it was checked. Run the command again "
            "(with --rehash if this repeats)."
        )
    try:
        return _decode(data)
    except (UnreadableImage, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _refused_by_pillow(error) from error
    except UnidentifiedImageError as error:
        if ref.location.lower().endswith(".heic"):
            raise UnreadableImage("HEIC can't be read, so convert the image to JPEG or PNG") from error
        raise UnreadableImage("the file is not an image, or is in a format that can't be read") from error
    except Exception as error:  # Pillow's decoders raise many kinds on broken bytes
        raise UnreadableImage(f"the image is damaged: {reason_of(error)}") from error


def _read(location: str) -> bytes | None:
    if is_s3(location):
        return read_object(location)
    try:
        if Path(location).stat().st_size > limits.IMAGE_BYTES:
            raise UnreadableImage(f"the file is over the limit of {limits.IMAGE_BYTES:,} bytes")
        return Path(location).read_bytes() if Path(location).is_file() else None
    except OSError:
        return None


def _decode(data: bytes) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise _too_large()
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greys, which Pillow's own conversion would clip to white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    depths = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((depth for depth in depths if values.max() <= depth), values.max())
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _too_large() -> UnreadableImage:
    return UnreadableImage(f"the image is over the limit of {limits.IMAGE_PIXELS:,} pixels")


def _refused_by_pillow(error: Exception) -> UnreadableImage:
    """Name the limit that an image passed. The host program may have lowered Pillow's, or made its warning an error."""
    limit = Image.MAX_IMAGE_PIXELS or 0
    if isinstance(error, Image.DecompressionBombError):
        limit *= 2
    if limit >= limits.IMAGE_PIXELS:
        return _too_large()
    return UnreadableImage(f"the image is over the limit of {limit:,} pixels that this program has set for Pillow")


def image_size(data: bytes) -> tuple[int, int] | None:
    """The width and height in an image's header, or None for bytes that are no image. Nothing is decoded."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            return image.size
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _refused_by_pillow(error) from error
    except Exception:
        return None


def looks_like_image(source: bytes | str) -> bool:
    """Whether some bytes, or the file at a path, start as an image does. Nothing is decoded."""
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS):
            return True
    except Exception:
        return False
