"""The bodies of requests and replies. The OpenAPI schema is made from these."""

import base64
import json
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from featurestore.errors import InputError
from featurestore.serving.server import limits

Body = TypeVar("Body")


class Refusal(Exception):
    """A request that gets an error's status, with a message for its sender."""

    def __init__(self, status: int, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def body(self) -> bytes:
        """The error as OpenAI's clients expect one."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        message = str(self).encode(errors="replace").decode()
        return msgspec.json.encode(ErrorReply(Error(message, kind, self.code)))


class Row:
    """One of a request's rows. Rows are counted as they are parsed, and are checked one by one later."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class PredictRequest(Struct, forbid_unknown_fields=True):
    """Rows to label, each as {COLUMN: value}. An image is its file's bytes in base64."""

    rows: Annotated[list[Row], Meta(min_length=1)]
    model: str | None = None


class PredictReply(Struct):
    """A line for each row. A row that got no answer has nulls, and `skipped` says why, by its place.

    `partial` says what a row lacked that was answered from its other cells.
    """

    model: str
    version: str
    classes: list[str]
    predicted: list[str | float | list[str] | None]
    probabilities: list[list[float] | None]
    skipped: dict[int, str]
    partial: dict[int, str]


class EmbeddingsRequest(Struct):
    """Texts to embed, as OpenAI's API takes them."""

    input: Annotated[list[Row], Meta(min_length=1)] | str
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(Struct, tag_field="object", tag="list"):
    model: str
    version: str
    data: list[Embedding]
    usage: Usage


class ModelEntry(Struct, tag_field="object", tag="model", omit_defaults=True):
    """A name that `route` takes as its `model`."""

    id: str
    version: str
    route: str
    created: int
    owned_by: str
    columns: dict[str, str] | None = None
    task: str | None = None
    classes: list[str] | None = None


class ModelsReply(Struct, tag_field="object", tag="list"):
    data: list[ModelEntry]


class SearchRequest(Struct, forbid_unknown_fields=True):
    """One query: `id`, `vector`, or else `text`, `image` or both. An image is its file's bytes in base64."""

    feature: str
    dataset: str | None = None
    id: str | None = None
    vector: list[float] | None = None
    text: Annotated[str, Meta(max_length=limits.TEXT_CHARACTERS)] | None = None
    image: str | None = None
    k: Annotated[int, Meta(ge=1, le=limits.HITS)] = 10
    metric: Literal["euclidean", "cosine"] | None = None
    split: str | None = None
    id_split: str | None = None
    where: dict[str, str | list[str]] | list[str] | str = []
    exact: bool = False


class Hit(Struct):
    id: str
    split: str
    label: Any
    distance: float
    cells: dict[str, str | None]


class StoreReply(Struct):
    """`version` has the number of the feature's version on each split."""

    feature: str
    dataset: str
    dataset_version: int
    version: dict[str, int]


class SearchReply(StoreReply):
    """`approximate` says that an index found the hits, and `recall` is then what it was measured to have."""

    metric: str
    hits: list[Hit]
    approximate: bool
    recall: float | None


class VectorsReply(StoreReply):
    ids: list[str]
    vectors: list[list[float]]


class Health(Struct):
    status: str


class Error(Struct):
    message: str
    type: str
    code: str
    param: str | None = None


class ErrorReply(Struct):
    error: Error


def parse(body: bytes, kind: type[Body]) -> Body:
    """Read a request's body. It stops at the first row past the limit."""
    count = 0

    def counted(_: type, value: Any) -> Row:
        nonlocal count
        count += 1
        if count > limits.ROWS:
            raise too_many_rows()
        return Row(value)

    try:
        try:
            return msgspec.json.decode(body, type=kind, dec_hook=counted)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeError):
            # Programs do write NaN, or half an emoji. Python's parser takes those, so they fail only their own rows.
            count = 0
            return msgspec.convert(json.loads(body), kind, dec_hook=counted)
    except msgspec.ValidationError as error:
        raise Refusal(400, f"The body doesn't fit this route: {error}. See /openapi.json.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON: {error}.") from None


def too_many_rows() -> Refusal:
    return Refusal(413, f"A request may have {limits.ROWS:,} rows. Send them in several.", "too_large")


def image_bytes(cell: Any, column: str) -> bytes:
    """An image that came as base64, or as a data: URL. Only its header is read, to hold it to the limits."""
    from featurestore.datasets.images.decoding import image_size

    if not cell:
        raise InputError(f"{column} is empty")
    try:
        encoded = cell.partition(";base64,")[2] if cell.startswith("data:") else cell
        data = base64.b64decode(encoded.replace("\n", "").replace("\r", ""), validate=True)
    except (AttributeError, ValueError):
        data = b""
    size = image_size(data)
    if size is None:
        raise InputError(f"{column} is no image. Send a file's bytes in base64: paths and URLs are never read")
    if size[0] * size[1] > limits.IMAGE_PIXELS:
        raise InputError(f"{column} is over the limit of {limits.IMAGE_PIXELS:,} pixels")
    if max(size) > limits.ASPECT_RATIO * min(size):
        raise InputError(f"{column} is over {limits.ASPECT_RATIO} times as long as it is wide")
    return data
