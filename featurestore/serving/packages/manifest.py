"""`package.json`: what a package holds, with the digest of each file."""

from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import xxhash

from featurestore.engine.onnx.standalone.graph import Graph
from featurestore.errors import DamagedError, InputError
from featurestore.serving.models.vectors import Feature
from featurestore.serving.rows import Kind

FORMAT = 1
MANIFEST = "package.json"
CARD = "README.md"  # has no digest, so that its owner may edit it
CLASSIFIER = "classifier.npz"
ENCODERS = "encoders"
WEIGHTS = "weights"  # in an encoder's folder, like the next
ADAPTER = "adapter"
REPAIR = "Copy the package again, or make it anew with `fstore package`."


class PackagedEncoder(msgspec.Struct, frozen=True):
    """One of the run's recipes. It has `graphs`, or else the `settings` that the engine runs it with."""

    recipe: dict[str, Any]  # as the run had it
    views: dict[str, list[str]]  # by tower
    graphs: dict[str, Graph] = {}
    settings: dict[str, Any] | None = None
    copied: bool = False  # whether the engine's weights are in the package
    why_no_graph: str = ""

    @property
    def precision(self) -> str:
        """What it computes in."""
        return next((graph.precision for graph in self.graphs.values()), self.recipe["precision"])

    @property
    def description(self) -> str:
        """How it runs, in words."""
        if self.graphs:
            return f"ONNX in {self.precision}"
        source = "a copy of its files" if self.copied else self.recipe["weights"]
        return f"torch in {self.precision}, from {source}"


class Replay(msgspec.Struct, frozen=True):
    """How the package did on the rows of one of the run's splits."""

    rows: int
    same_answers: int
    gap: float  # the mean of each row's largest difference in probability; in regression, in standard deviations
    run_score: float | None  # None where these rows leave it undefined
    package_score: float | None
    learnt: bool = False  # whether the classifier was fitted on these rows too, which flatters both scores


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    fstore: str  # the release that made it
    run: dict[str, Any]
    columns: dict[str, Kind]
    features: list[Feature]
    encoders: dict[str, PackagedEncoder]  # by the name of its folder
    replays: dict[str, Replay] = {}  # "test", and for int8 "val"
    files: dict[str, str] = {}
    version: str = ""  # the digest of all the rest

    @property
    def asks_model(self) -> bool:
        """Whether it holds a generative model and its question, in the place of encoders and a classifier."""
        return "details" in self.run

    def sealed(self, folder: Path) -> "Manifest":
        """With the digests of the files that are in the folder now."""
        files = {name: _digest(folder / name) for name in files_in(folder) if name not in (MANIFEST, CARD)}
        listed = msgspec.structs.replace(self, files=files)
        document = msgspec.json.decode(msgspec.json.encode(listed))
        return msgspec.structs.replace(listed, version=_version(document))

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def check_files(self, folder: Path) -> None:
        for name, digest in self.files.items():
            if not (folder / name).is_file():
                raise DamagedError(f"{folder / name} is missing. {REPAIR}")
            if _digest(folder / name) != digest:
                raise DamagedError(f"{folder / name} differs from its digest. {REPAIR}")


def is_package(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST
    if not is_package(folder):
        raise InputError(f"{folder} is no package, since it has no {MANIFEST}. Make one with `fstore package`.")
    try:
        document = msgspec.json.decode(file.read_bytes(), type=dict)
        if document.get("format", 0) > FORMAT:
            raise InputError(
                f"{folder} is in package format {document['format']}, and this fstore reads {FORMAT}. Upgrade fstore."
            )
        manifest = msgspec.convert(document, Manifest)
    except (msgspec.DecodeError, TypeError) as error:
        raise DamagedError(f"{file} is not as fstore writes it: {error}. {REPAIR}") from error
    if manifest.version != _version(document):
        raise DamagedError(f"{file} differs from its digest. {REPAIR}")
    for name in (*manifest.files, *manifest.encoders):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or set(name) & set("\\:"):
            raise DamagedError(f"{file} points outside its folder, to {name}. {REPAIR}")
    return manifest


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _version(document: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(document | {"version": ""}, order="sorted"))


def _digest(file: Path) -> str:
    digest = xxhash.xxh3_128()
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()
