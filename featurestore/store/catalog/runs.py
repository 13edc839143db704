"""Saved evaluations, and scratch space for those that take long."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from featurestore.datasets.dataset import Dataset
from featurestore.errors import DamagedError, NotFoundError, suggest, warn
from featurestore.store.catalog.pins import first_removed, pinned_paths
from featurestore.store.features.versions import Version
from featurestore.store.io.documents import (
    DamagedFileError,
    Document,
    digest,
    read_checked,
    read_document,
    seal,
    well_formed,
)
from featurestore.store.io.storage import Storage
from featurestore.util.files import TEMPORARY
from featurestore.util.names import check_name

RUNS = "_fstore/runs"
DRAFTS = "_fstore/drafts"
RECORD = "run.json"
Names = list[str]  # within `Runs`, `list` is a method


class Runs:
    """Saves and loads runs. Each is a record and some files. It exists once the record, written last, does."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def save(
        self, record: Document, files: Mapping[str, bytes], *, dataset: Dataset, versions: Sequence[Version]
    ) -> str:
        """Keep a run and return its id. Its table and its versions are then safe from `rm` and `gc`."""
        run = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        paths = list(dict.fromkeys(version.path for version in versions))
        record = {**record, "id": run, "dataset": dataset.name, "dataset_version": dataset.version, "versions": paths}
        digests = {name: digest(data) for name, data in files.items()}
        document = seal(_record_path(run), {"record": record, "files": digests})
        self._storage.each(lambda name: self._storage.write(_file_path(run, name), files[name]), files)
        self._storage.write(_record_path(run), document)
        if error := first_removed(self._storage, pinned_paths(record)):
            warn(f"The run {run} is saved, but can't be repeated: {error}")
        return run

    def ids(self) -> Names:
        parts = (entry.path.removeprefix(f"{RUNS}/").partition("/") for entry in self._storage.walk(RUNS))
        return sorted(run for run, _, name in parts if name == RECORD)

    def list(self, dataset: str | None = None) -> list[Document]:
        """The records, oldest first."""
        records = filter(None, self._storage.map_small(self._load_or_warn, self.ids()))
        return sorted((r for r in records if dataset in (None, r["dataset"])), key=lambda record: record["created"])

    def load(self, run_id: str) -> Document:
        document = self._document(run_id)
        with well_formed(_record_path(run_id)):
            record = {**document["record"], "id": run_id, "created": str(document["created"])}
            pinned_paths(record)
        return record

    def files(self, run_id: str) -> dict[str, str]:
        """The digest of each of a run's files."""
        with well_formed(_record_path(run_id)):
            return dict(self._document(run_id)["files"])

    def file(self, run_id: str, name: str) -> bytes:
        if name not in (files := self.files(run_id)):
            raise NotFoundError(f"The run {run_id} has no file {name!r}. {suggest(name, files)}")
        return read_checked(self._storage, _file_path(run_id, name), files[name], "Run the evaluation again.")

    def draft(self, key: str) -> "Draft":
        return Draft(self._storage, f"{DRAFTS}/{digest(key.encode())}")

    def _document(self, run: str) -> Document:
        if document := read_document(self._storage, _record_path(run)):
            return document
        if run in (known := self.ids()):
            raise DamagedFileError(_record_path(run))
        raise NotFoundError(f"The store has no run {run!r}. {suggest(run, reversed(known)) or 'It has none yet.'}")

    def _load_or_warn(self, run: str) -> Document | None:
        try:
            return self.load(run)
        except DamagedError as error:
            warn(str(error))
        except NotFoundError:
            pass  # removed since the listing
        return None


class Draft:
    """Named pieces of an unfinished run. A damaged piece counts as missing, so that it is made again."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage = storage
        self._folder = folder

    def put(self, name: str, data: bytes) -> None:
        self._storage.write(f"{self._folder}/{name}", _header(name, data) + data)

    def get(self, name: str) -> bytes | None:
        header, newline, data = (self._storage.read(f"{self._folder}/{name}") or b"").partition(b"\n")
        return data if header + newline == _header(name, data) else None

    def names(self) -> Names:
        paths = (entry.path for entry in self._storage.walk(self._folder) if not entry.path.endswith(TEMPORARY))
        return sorted(path.removeprefix(f"{self._folder}/") for path in paths)

    def discard(self) -> None:
        self._storage.erase(self._folder)


def run_folder(run: str) -> str:
    return f"{RUNS}/{check_name('run', run)}"


def _record_path(run: str) -> str:
    return f"{run_folder(run)}/{RECORD}"


def _file_path(run: str, name: str) -> str:
    return f"{run_folder(run)}/files/{name}"


def _header(name: str, data: bytes) -> bytes:
    return f"{digest(name.encode())}{digest(data)}\n".encode()
