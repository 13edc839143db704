"""An experiment file: models, setups and evaluations in TOML."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, suggest
from featurestore.util.names import check_name
from featurestore.util.schema import check_table, located
from featurestore.workflows.experiments.kinds import KINDS, Kind

Table = Mapping[str, Any]
_SETUPS = Sequence[str | Table]
_TOP = {
    "title": str,
    "dataset": str,
    "precision": str,
    "skip_missing": bool,
    "notes": Sequence[str],
    "published_notes": Sequence[str],
    "inputs": Mapping[str, Sequence[str]],
    "models": Mapping[str, Table],
    "setups": _SETUPS,
    "evaluate": Sequence[Table],
}
_MODEL = {"source": str, "weights": str, "revision": str, "precision": str, "prompt": str, "max_tokens": int}
_SETUP = {"setup": str, "published": Mapping[str, float]}


@dataclass(frozen=True)
class Step:
    """One kind of evaluation, on some setups."""

    place: str
    kind: Kind
    options: dict[str, Any]
    setups: dict[str, dict[str, float]]  # each with its published macro-F1 by dataset


@dataclass(frozen=True)
class ExperimentFile:
    path: Path
    steps: list[Step]
    models: dict[str, dict[str, Any]]
    inputs: Mapping[str, Sequence[str]]
    title: str | None = None
    dataset: str | None = None
    precision: str | None = None
    skip_missing: bool = False
    notes: Sequence[str] = ()
    published_notes: Sequence[str] = ()


def read_experiment(file: str | os.PathLike[str]) -> ExperimentFile:
    """A file, or the name of a shipped one such as "table3"."""
    path = _find(Path(file))
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error
    with located(str(path)):
        check_table(document, _TOP)
        if not document.get("evaluate"):
            raise InputError('It evaluates nothing. Add an [[evaluate]] table, such as one with kind = "knn".')
    shared = document.pop("setups", [])
    steps = [
        _step(f"{path}, [[evaluate]] {number}", entry, shared, path.parent)
        for number, entry in enumerate(document.pop("evaluate"), 1)
    ]
    models = {name: _model(path, name, entry) for name, entry in document.pop("models", {}).items()}
    used = {part.partition(":")[0] for step in steps for setup in step.setups for part in setup.split("+")}
    if unused := [name for name in models if name not in used]:
        raise InputError(f"{path}: No setup uses [models.{unused[0]}]. {suggest(unused[0], sorted(used))}")
    return ExperimentFile(path, steps, models, document.pop("inputs", {}), **document)


def shipped() -> dict[str, Path]:
    """A wheel holds these files inside the package, and a checkout in its top-level probes/."""
    here = Path(__file__).parent
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[2] / "probes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    if path.stem in shipped() and path.parent in (Path(), Path("probes")):
        return shipped()[path.stem]
    raise InputError(f"There is no experiment file {path}. Check the path, or name one of: {', '.join(shipped())}.")


def _step(place: str, entry: Table, shared: list[Any], folder: Path) -> Step:
    with located(place):
        if (name := str(entry.get("kind", ""))) not in KINDS:
            raise InputError(f"{f'Unknown kind {name!r}' if name else 'Give it a kind'}. {suggest(name, KINDS)}")
        check_table(entry, {"kind": str, "setups": _SETUPS, **KINDS[name].options})
        options = {key: value for key, value in entry.items() if key not in ("kind", "setups")}
        for key, choices in KINDS[name].choices.items():
            if key in options and options[key] not in choices:
                raise InputError(f"Unknown {key} {options[key]!r}. {suggest(options[key], choices)}")
        for key in {"classifier", "grid", "prompt"} & options.keys():
            if isinstance(options[key], str):
                options[key] = str(folder.absolute() / Path(options[key]).expanduser())
        if not (setups := dict(map(_setup, entry.get("setups", shared)))):
            raise InputError('It has no setups. Add some, such as: setups = ["minilm:claim"]')
        return Step(place, KINDS[name], options, setups)


def _setup(entry: str | Table) -> tuple[str, dict[str, float]]:
    entry = {"setup": entry} if isinstance(entry, str) else entry
    check_table(entry, _SETUP)
    if "setup" not in entry:
        raise InputError('A table among the setups needs its own, as in { setup = "minilm:claim" }.')
    published = entry.get("published", {})
    if not all(0 <= figure <= 1 for figure in published.values()):
        raise InputError(f"The published macro-F1 of {entry['setup']} must be from 0 to 1.")
    return "+".join(part.strip() for part in entry["setup"].split("+")), published


def _model(path: Path, name: str, entry: Table) -> dict[str, Any]:
    """A source or weights that start with a dot are a folder beside the file."""
    with located(f"{path}, [models.{name}]"):
        check_name("model", name)
        check_table(entry, _MODEL)
    folders = [key for key in ("source", "weights") if entry.get(key, "").startswith(".")]
    return {**entry, **{key: str(path.parent.absolute() / entry[key]) for key in folders}}
