"""Tables in a .gz, .bz2, .xz or .zip file. Each is unpacked to a temporary file, within a limit."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PosixPath, PurePosixPath
from typing import IO, Any

from featurestore.datasets import limits
from featurestore.datasets.vocabulary import CLUTTER, IMAGE_ENDINGS
from featurestore.errors import InputError, reason_of, warn
from featurestore.util.files import Scratch
from featurestore.util.names import usual_split

_STREAMS: dict[str, Callable[[Path], Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
ENDINGS = {*_STREAMS, "zip"}
# zipfile raises RuntimeError for a password or an unknown method.
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)
_BLOCK_BYTES = 1 << 20


class Unpacked(PosixPath):
    """A file that was in an archive. Messages show it as ARCHIVE/NAME, and opening it opens a temporary copy."""

    archive: Path
    copy: Scratch

    def __fspath__(self) -> str:
        return self.copy.path


def unpack(archive: Path, split: str | None, table_endings: Collection[str]) -> list[tuple[str | None, Unpacked]]:
    """An archive's table with `split`; or, if it has several, those that are named as splits, each with its own."""
    if opener := _STREAMS.get(archive.suffix.lower().removeprefix(".")):
        if archive.stem.lower().endswith(".tar"):
            raise InputError(f"{archive} can't be read as it is. Unpack it, and name the table or folder in it.")
        with _reading(archive), opener(archive) as packed:
            return [(split, _copied(archive, archive.stem, packed))]
    with _reading(archive), zipfile.ZipFile(archive) as members:
        chosen = _tables(archive, members.namelist(), split, table_endings)
        _check_size(archive, sum(members.getinfo(name).file_size for name in chosen))
        unpacked = []
        for name, its_split in chosen.items():
            with members.open(name) as packed:
                unpacked.append((its_split, _copied(archive, name, packed)))
        return unpacked


def _tables(archive: Path, names: list[str], split: str | None, endings: Collection[str]) -> dict[str, str | None]:
    """The members to read, with their splits."""
    paths = {name: PurePosixPath(name) for name in names if not name.endswith("/")}
    files = {name: path for name, path in paths.items() if not any(part.startswith(CLUTTER) for part in path.parts)}
    tables = [name for name, path in files.items() if path.suffix.lower().removeprefix(".") in endings]
    tables = tables or [name for name in files if name.lower().endswith(".txt")]
    if len(files) == 1:  # pandas names the table in a.zip just "a"
        tables = tables or [name for name, path in files.items() if not path.suffix]
    if not tables:
        raise InputError(f"{archive} holds no table. If it holds images, unpack it and name the folder.")
    if images := sum(name.lower().endswith(IMAGE_ENDINGS) for name in files):
        warn(f"{archive} holds {images:,} images, which are not read from an archive. Unpack it to use them.")
    if len(tables) == 1:
        return {tables[0]: split}
    splits = {name: usual_split(files[name].stem) for name in tables}
    chosen = {name: found for name, found in splits.items() if found and split in (None, found)}
    if not chosen or len(set(chosen.values())) < len(chosen):
        raise InputError(f"{archive} holds several tables: {', '.join(tables[:10])}. Unpack it, and name yours.")
    if others := [name for name in tables if not splits[name]]:
        warn(f"{archive}: only the tables that are named as splits are read, not {', '.join(others[:10])}.")
    return dict(chosen)


def _copied(archive: Path, name: str, packed: IO[bytes]) -> Unpacked:
    unpacked = Unpacked(archive, name.lstrip("/"))
    unpacked.archive = archive
    unpacked.copy = Scratch()
    with unpacked.open("wb") as file:
        while True:
            with _reading(archive, (*_DAMAGE, OSError)):  # gzip and bz2 raise that for bad bytes
                block = packed.read(_BLOCK_BYTES)
            if not block:
                return unpacked
            _check_size(archive, file.tell() + len(block))
            file.write(block)


def _check_size(archive: Path, size: int) -> None:
    limit = max(limits.DOCUMENT_BYTES, limits.UNPACKED_RATIO * archive.stat().st_size)
    if size > limit:
        raise InputError(f"{archive} unpacks to over the limit of {limit:,} bytes. If it is sound, unpack it yourself.")


@contextmanager
def _reading(archive: Path, errors: tuple[type[Exception], ...] = _DAMAGE) -> Iterator[None]:
    """Name a damaged archive as the cause."""
    try:
        yield
    except errors as error:
        raise InputError(
            f"{archive} can't be unpacked: {reason_of(error)}.\nUnpack it yourself, or fetch it again."
        ) from error
