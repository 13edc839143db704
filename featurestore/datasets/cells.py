"""What a model is shown: texts, and references to images."""

from dataclasses import dataclass, field

from featurestore.errors import InputError


@dataclass(frozen=True)
class ImageRef:
    """An image by the digest of its bytes. They are in `data`, or else at `location`: a path or an s3:// URL."""

    digest: bytes
    location: str = field(compare=False)
    data: bytes | None = field(default=None, compare=False, repr=False)


Cell = str | ImageRef


class UnreadableImage(InputError):
    """Bytes that are no image, or too large a one. The message is the reason."""


def is_url(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def is_s3(location: str) -> bool:
    return location.startswith("s3://")
