"""A user's own classifier: a scikit-learn estimator or a torch module, as an object or as FILE.py:NAME."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from featurestore.errors import FstoreError, InputError, suggest
from featurestore.probes.classifier import Classifier


def load_classifier(
    source: Any, axes: dict[str, list[Any]], halving: bool, epochs: int, patience: int, device: str | None
) -> Classifier:
    """With no source, the paper's MLP."""
    if source is None:
        from featurestore.probes.mlp.search import MlpProbe

        return MlpProbe(axes, halving, epochs, patience, device)
    name, thing, code = _from_file(source) if isinstance(source, str) else (_name_of(source), source, None)
    if (inspect.isclass(thing) or inspect.isfunction(thing)) and _needs_no_arguments(thing):
        with blamed_on(name):
            made = thing()
        thing = made if hasattr(made, "fit") else thing
    classifier: Classifier
    if hasattr(thing, "fit") and not inspect.isclass(thing):
        from featurestore.probes.estimators import Estimator

        if halving:
            raise InputError("--halving prunes by epoch, so it needs a torch module. Leave it out.")
        classifier = Estimator(name, thing, axes)
    elif callable(thing):
        from featurestore.probes.mlp.modules import ModuleProbe

        classifier = ModuleProbe(name, thing, axes, halving, epochs, patience, device)
    else:
        raise InputError(f"{name} is no scikit-learn estimator, torch module, or function that makes one.")
    classifier.options["custom"] = {"source": source if code else None, "code": code}
    return classifier


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """A failure in a user's code, as one line that says where."""
    try:
        yield
    except FstoreError:
        raise
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not _is_library(each.filename)]
        where = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"The classifier {name} failed{where}: {type(error).__name__}: {reason}") from error


def _is_library(filename: str) -> bool:
    return filename.startswith(("<", sys.prefix, sys.base_prefix + "/lib", str(Path(__file__).parents[1])))


def _from_file(source: str) -> tuple[str, Any, str]:
    """The name, what it stands for, and a digest of the file."""
    file, _, name = source.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f"Name a classifier as FILE.py:NAME, not {source!r}.")
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"There is no file {file}. Check the path in {source}.")
    code = path.read_bytes()
    digest = xxh3_64_hexdigest(code)
    spec = importlib.util.spec_from_file_location(f"fstore_classifier_{digest}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))  # as for a script, so that it finds its neighbours
    try:
        with blamed_on(name):
            exec(compile(code, path, "exec"), vars(module))
    finally:
        sys.path.remove(folder)
    if not hasattr(module, name):
        raise InputError(f"{file} defines no {name}. {suggest(name, (n for n in vars(module) if n[0] != '_'))}")
    return name, getattr(module, name), digest


def _name_of(thing: Any) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def _needs_no_arguments(make: Any) -> bool:
    try:
        inspect.signature(make).bind()
    except TypeError:
        return False
    return True
