"""Small files to read, and a plain view of what was read."""

import csv
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from featurestore.datasets import Dataset, read_dataset


def picture(seed, format="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def as_csv(rows, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def read(content, name="table.csv", **options):
    """The dataset of a file with this text, these bytes or these rows."""
    return read_dataset("data", write(name, as_csv(content) if isinstance(content, list) else content), **options)


def rows_of(dataset):
    """Every row in table order."""
    placed = {
        position: row
        for split in dataset.splits
        for position, row in zip(dataset.table_positions(split), dataset.head(split, dataset.size(split)), strict=True)
    }
    return [placed[position] for position in sorted(placed)]


def column(dataset, name):
    return [row[name] for row in rows_of(dataset)]


def split_of(dataset, key="id"):
    return {row[key]: row["split"] for row in rows_of(dataset)}


def saved(dataset):
    file = io.BytesIO()
    dataset.write(file)
    return file.getvalue()


def reloaded(dataset):
    data = saved(dataset)
    return Dataset.load(dataset.describe(), lambda: pa.BufferReader(data), name=dataset.name, version=1)
