"""Running a user's Python file, and saying where it failed."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from featurestore.errors import FstoreError, InputError, reason_of, suggest


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Turn a failure in a user's code into one line that says where."""
    try:
        yield
    except FstoreError:
        raise
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not _is_library(each.filename)]
        where = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        raise InputError(f"The classifier {name} failed{where}: {type(error).__name__}: {reason_of(error)}") from error


def _is_library(filename: str) -> bool:
    return filename.startswith(("<", sys.prefix, sys.base_prefix + "/lib", str(Path(__file__).parents[1])))


def load_from_file(source: str) -> tuple[str, Any, str]:
    """Run FILE.py:NAME, and give the name, what it stands for, and a digest of the file."""
    file, _, name = source.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f"Name a classifier as FILE.py:NAME, not {source!r}.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {file}. Check the path in {source}.")
    code = path.read_bytes()
    digest = xxh3_64_hexdigest(code)
    spec = importlib.util.spec_from_file_location(f"fstore_classifier_{digest}", path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # as for a script, so that it finds its neighbours
    try:
        with blamed_on(name):
            exec(compile(code, path, "exec"), vars(module))
    finally:
        sys.path.remove(folder)
    if not hasattr(module, name):
        raise InputError(f"{file} defines no {name}. {suggest(name, (n for n in vars(module) if n[0] != '_'))}")
    return name, getattr(module, name), digest
