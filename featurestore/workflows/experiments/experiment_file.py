"""An experiment file: models, setups and evaluations in TOML."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from featurestore.datasets.tasks import Task
from featurestore.errors import InputError, suggest
from featurestore.models.recipe import Long
from featurestore.scores.catalog import SCORES
from featurestore.util.names import check_name
from featurestore.util.schema import located, parse
from featurestore.workflows.experiments.kinds import KINDS, Kind


@dataclass
class _Setup:
    setup: str
    published: dict[str, float] = field(default_factory=dict)


@dataclass
class _Model:
    source: str | None = None
    weights: str | None = None
    revision: str | None = None
    precision: str | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    long: Long | None = None


@dataclass
class _Evaluate:
    """The keys of an [[evaluate]] table that are not its function's options."""

    kind: str = ""
    setups: list[str | _Setup] | None = None


@dataclass
class _Document:
    title: str | None = None
    dataset: str | None = None
    precision: str | None = None
    score: str | None = None
    target: str | None = None
    task: Task | None = None
    skip_missing: bool = False
    notes: list[str] = field(default_factory=list)
    published_notes: list[str] = field(default_factory=list)
    inputs: dict[str, list[str]] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    setups: list[str | _Setup] = field(default_factory=list)
    evaluate: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """One kind of evaluation, on some setups."""

    place: str
    kind: Kind
    options: dict[str, Any]
    setups: dict[str, dict[str, float]]  # each with its published score by dataset


@dataclass(frozen=True)
class ExperimentFile:
    """What a file asks for, checked."""

    path: Path
    steps: list[Step]
    models: dict[str, dict[str, Any]]
    inputs: Mapping[str, Sequence[str]]
    title: str | None = None
    dataset: str | None = None
    precision: str | None = None
    score: str | None = None
    target: str | None = None
    task: Task | None = None
    skip_missing: bool = False
    notes: Sequence[str] = ()
    published_notes: Sequence[str] = ()


def read_experiment(file: str | os.PathLike[str]) -> ExperimentFile:
    """Read and check a file, or a shipped one by its name, such as "table3"."""
    path = _find(Path(file))
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error
    with located(str(path)):
        document = parse(_Document, table)
        if document.score and document.score not in SCORES:
            raise InputError(f"Unknown score {document.score!r}. {suggest(document.score, SCORES)}")
        if not document.evaluate:
            raise InputError('It evaluates nothing. Add an [[evaluate]] table, such as one with kind = "knn".')
    steps = [
        _step(f"{path}, [[evaluate]] {number}", entry, document, path.parent)
        for number, entry in enumerate(document.evaluate, 1)
    ]
    models = {name: _model(path, name, entry) for name, entry in document.models.items()}
    used = {feature.partition(":")[0] for step in steps for setup in step.setups for feature in re.split("[+~]", setup)}
    if unused := [name for name in models if name not in used]:
        raise InputError(f"{path}: No setup uses [models.{unused[0]}]. {suggest(unused[0], sorted(used))}")
    return ExperimentFile(
        path,
        steps,
        models,
        document.inputs,
        title=document.title,
        dataset=document.dataset,
        precision=document.precision,
        score=document.score,
        target=document.target,
        task=document.task,
        skip_missing=document.skip_missing,
        notes=document.notes,
        published_notes=document.published_notes,
    )


def shipped() -> dict[str, Path]:
    """The shipped files, by name. A wheel holds them inside the package, and a checkout in its top-level probes/."""
    here = Path(__file__).parent
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[2] / "probes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    if path.stem in shipped() and path.parent in (Path(), Path("probes")):
        return shipped()[path.stem]
    raise InputError(f"There is no experiment file {path}. Check the path, or name one of: {', '.join(shipped())}.")


def _step(place: str, entry: dict[str, Any], document: _Document, folder: Path) -> Step:
    options = dict(entry)
    with located(place):
        own = parse(_Evaluate, {key: options.pop(key) for key in ("kind", "setups") if key in options})
        if own.kind not in KINDS:
            problem = f"Unknown kind {own.kind!r}" if own.kind else "Give it a kind"
            raise InputError(f"{problem}. {suggest(own.kind, KINDS)}")
        KINDS[own.kind].check(options)
        for key in {"classifier", "grid", "prompt"} & options.keys():
            if isinstance(options[key], str) and (key, options[key]) != ("classifier", "attention"):
                options[key] = str(folder.absolute() / Path(options[key]).expanduser())
        setups = dict(_setup(each) for each in (document.setups if own.setups is None else own.setups))
        if not setups:
            raise InputError('It has no setups. Add some, such as: setups = ["minilm:claim"]')
        return Step(place, KINDS[own.kind], options, setups)


def _setup(entry: str | _Setup) -> tuple[str, dict[str, float]]:
    entry = _Setup(entry) if isinstance(entry, str) else entry
    return re.sub(r"\s*([+~])\s*", r"\1", entry.setup.strip()), entry.published


def _model(path: Path, name: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Check a model's entry. A source or weights that start with a dot are a folder beside the file."""
    with located(f"{path}, [models.{name}]"):
        check_name("model", name)
        parse(_Model, entry)
    folders = [key for key in ("source", "weights") if entry.get(key, "").startswith(".")]
    return {**entry, **{key: str(path.parent.absolute() / entry[key]) for key in folders}}
