"""Small pictures that travel inside the page."""

import base64
import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from featurestore.datasets.cells import ImageRef
from featurestore.datasets.images.decoding import open_image
from featurestore.errors import FstoreError

MAX_THUMBNAILS = 600
SIZE = (224, 168)
THREADS = 4  # each holds a whole decoded image


def thumbnails(images: Iterable[ImageRef]) -> tuple[dict[ImageRef, str], list[str]]:
    """Data URLs for the first images that fit, and notes on those that are skipped."""
    distinct = list(dict.fromkeys(images))
    wanted = distinct[:MAX_THUMBNAILS]
    with ThreadPoolExecutor(THREADS) as pool:
        made = {image: url for image, url in zip(wanted, pool.map(_data_url, wanted), strict=True) if url}
    notes = []
    if missing := len(wanted) - len(made):
        which = f"{missing:,} of the images" if made else "The images"
        notes.append(f"{which} are missing, changed or unreadable, so their rows have no thumbnails.")
    if made and len(distinct) > len(wanted):
        notes.append(f"To keep the file small, it holds thumbnails for {len(made):,} of {len(distinct):,} images.")
    return made, notes


def _data_url(reference: ImageRef) -> str | None:
    try:
        image = open_image(reference)
    except FstoreError:
        return None
    image.thumbnail(SIZE)
    file = io.BytesIO()
    image.save(file, "WEBP", quality=55, method=2)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
