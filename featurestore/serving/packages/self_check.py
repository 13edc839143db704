"""Made-up rows and what the package gave for them, so that loading finds a machine that computes something else."""

import base64
import io
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from featurestore.errors import ModelError
from featurestore.serving.models.vectors import Inputs, VectorModel, comparable

CHECK = "check.json"
TEXTS = ("A plain sentence, made up for this check.", "Zoë's CAFÉ\tpaid 1,250 € in 東京 {text} \N{GRINNING FACE}")
IMAGE_SIZES = ((24, 40), (33, 19))
# The largest relative error of a vector. Other hardware rounds otherwise, and far more so below float32.
EXACT = 1e-3
ROUNDED = 0.25


class _Check(msgspec.Struct):
    rows: list[dict[str, Any]]  # an image is in base64
    vectors: list[list[list[float]]]  # by feature
    probabilities: list[list[float]]


def write_check(model: VectorModel, folder: Path) -> None:
    rows = [_made_up_row(model, number) for number in range(len(TEXTS))]
    inputs = _inputs(model, rows)
    vectors = [comparable(matrix).tolist() for matrix in inputs.vectors]
    check = _Check(rows, vectors, model.probabilities(inputs).tolist())
    (folder / CHECK).write_bytes(msgspec.json.encode(check))


def run_check(model: VectorModel, folder: Path, precisions: dict[str, str]) -> None:
    """Refuse a model that doesn't give what it gave when it was packaged. `precisions` are its encoders'."""
    check = msgspec.json.decode((folder / CHECK).read_bytes(), type=_Check)
    inputs = _inputs(model, check.rows)
    wanted = [np.array(matrix, np.float32) for matrix in check.vectors]
    fix = "Use the releases of fstore and its libraries that made it, or package the run again."
    for feature, got, want in zip(model.features, map(comparable, inputs.vectors), wanted, strict=True):
        tolerance = EXACT if precisions.get(feature.encoder or "", "fp32") == "fp32" else ROUNDED
        if not (np.linalg.norm(got - want, axis=1) <= tolerance * np.linalg.norm(want, axis=1)).all():
            raise ModelError(f"{folder} fails its self-check here: {feature.name} gives other vectors. {fix}")
    # The classifier gets the recorded vectors, so that it is held to them exactly. Tokens are not recorded.
    has_tokens = any(matrix.dtype == object for matrix in inputs.vectors)
    probabilities = model.probabilities(inputs if has_tokens else inputs._replace(vectors=wanted))
    tolerance = ROUNDED if has_tokens else EXACT
    if not np.allclose(probabilities, check.probabilities, rtol=tolerance, atol=tolerance):
        raise ModelError(f"{folder} fails its self-check here: its classifier gives other answers. {fix}")


def _inputs(model: VectorModel, rows: list[dict[str, Any]]) -> Inputs:
    images = [column for column, kind in model.columns.items() if kind == "image"]
    decoded = [row | {column: base64.b64decode(row[column]) for column in images} for row in rows]
    inputs, skipped = model.inputs(decoded)
    for reason in skipped.values():
        raise ModelError(f"The package can't embed a made-up row: {reason}.")
    return inputs


def _made_up_row(model: VectorModel, number: int) -> dict[str, Any]:
    from PIL import Image

    random = np.random.default_rng(number)
    row: dict[str, Any] = {}
    for place, (column, kind) in enumerate(model.columns.items()):
        if kind == "image":
            file = io.BytesIO()
            Image.fromarray(random.integers(0, 256, (*IMAGE_SIZES[number], 3), np.uint8)).save(file, "PNG")
            row[column] = base64.b64encode(file.getvalue()).decode()
        elif kind == "vector":
            width = next(feature.width for feature in model.features if feature.columns == [column])
            row[column] = random.normal(size=width).round(3).tolist()
        else:
            row[column] = TEXTS[(number + place) % len(TEXTS)] if kind == "text" else str(number)
    return row
