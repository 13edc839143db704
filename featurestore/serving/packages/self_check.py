"""Made-up rows and what the package gave for them, so that loading finds a machine that computes something else."""

import base64
import io
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from featurestore.errors import ModelError
from featurestore.serving.models.model import ResidentModel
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


def write_check(model: ResidentModel, folder: Path) -> None:
    rows = [_made_up_row(model, number) for number in range(len(TEXTS))]
    if isinstance(model, VectorModel):
        inputs = _inputs(model, rows)
        vectors = [comparable(matrix).tolist() for matrix in inputs.vectors]
        check = _Check(rows, vectors, model.probabilities(inputs).tolist())
    else:
        check = _Check(rows, [], _asked(model, rows).tolist())
    (folder / CHECK).write_bytes(msgspec.json.encode(check))


def run_check(model: ResidentModel, folder: Path, precisions: dict[str, str]) -> None:
    """Refuse a model that doesn't give what it gave when it was packaged. `precisions` are its encoders'."""
    check = msgspec.json.decode((folder / CHECK).read_bytes(), type=_Check)
    if isinstance(model, VectorModel):
        problem = _vectors_problem(model, check, precisions)
    else:
        tolerance = EXACT if set(precisions.values()) == {"fp32"} else ROUNDED
        is_same = np.allclose(_asked(model, check.rows), check.probabilities, rtol=0, atol=tolerance)
        problem = None if is_same else "its model gives other answers"
    if problem:
        raise ModelError(
            f"{folder} fails its self-check here: {problem}. "
            "Use the releases of fstore and its libraries that made it, or package the run again."
        )


def _vectors_problem(model: VectorModel, check: _Check, precisions: dict[str, str]) -> str | None:
    inputs = _inputs(model, check.rows)
    wanted = [np.array(matrix, np.float32) for matrix in check.vectors]
    for feature, got, want in zip(model.features, map(comparable, inputs.vectors), wanted, strict=True):
        tolerance = EXACT if precisions.get(feature.encoder or "", "fp32") == "fp32" else ROUNDED
        if not (np.linalg.norm(got - want, axis=1) <= tolerance * np.linalg.norm(want, axis=1)).all():
            return f"{feature.name} gives other vectors"
    # The classifier gets the recorded vectors, so that it is held to them exactly. Tokens are not recorded.
    has_tokens = any(matrix.dtype == object for matrix in inputs.vectors)
    probabilities = model.probabilities(inputs if has_tokens else inputs._replace(vectors=wanted))
    tolerance = ROUNDED if has_tokens else EXACT
    is_same = np.allclose(probabilities, check.probabilities, rtol=tolerance, atol=tolerance)
    return None if is_same else "its classifier gives other answers"


def _asked(model: ResidentModel, rows: list[dict[str, Any]]) -> np.ndarray:
    """A generative model's probabilities. One that replies freely has none, and is only seen to run."""
    outputs = model.outcomes(_decoded(model, rows)).outputs
    return np.empty(0) if outputs.probabilities is None else outputs.probabilities


def _decoded(model: ResidentModel, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    images = [column for column, kind in model.columns.items() if kind == "image"]
    return [row | {column: base64.b64decode(row[column]) for column in images} for row in rows]


def _inputs(model: VectorModel, rows: list[dict[str, Any]]) -> Inputs:
    inputs, skipped = model.inputs(_decoded(model, rows))
    for reason in skipped.values():
        raise ModelError(f"The package can't embed a made-up row: {reason}.")
    return inputs


def _made_up_row(model: ResidentModel, number: int) -> dict[str, Any]:
    from PIL import Image

    random = np.random.default_rng(number)
    row: dict[str, Any] = {}
    for place, (column, kind) in enumerate(model.columns.items()):
        if kind == "image":
            file = io.BytesIO()
            Image.fromarray(random.integers(0, 256, (*IMAGE_SIZES[number], 3), np.uint8)).save(file, "PNG")
            row[column] = base64.b64encode(file.getvalue()).decode()
        elif kind == "vector" and isinstance(model, VectorModel):
            width = next(feature.width for feature in model.features if feature.columns == [column])
            row[column] = random.normal(size=width).round(3).tolist()
        else:
            row[column] = TEXTS[(number + place) % len(TEXTS)] if kind == "text" else str(number)
    return row
