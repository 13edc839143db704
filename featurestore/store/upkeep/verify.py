"""Checking every digest in a store, and recording damage for the next run to repair."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from featurestore.errors import DamagedError, FstoreError, StorageError, warn
from featurestore.store.catalog.runs import Runs, run_folder
from featurestore.store.catalog.tags import read_tag, tag_names, tag_path
from featurestore.store.features.current import list_features, repair_command
from featurestore.store.features.parts import INDEX, PARTS, Part
from featurestore.store.features.versions import Version, list_versions
from featurestore.store.io.documents import DamagedFileError, Document
from featurestore.store.io.publishing import RemovedError
from featurestore.store.io.storage import Storage
from featurestore.store.tables.files import name_of
from featurestore.store.tables.versions import Tables
from featurestore.store.upkeep.deleting import Pins
from featurestore.util.arrays.frames import Records

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Damage:
    """A damaged version, tag, run or part.

    Attributes:
        path: Where it is in the store.
        files: Its damaged files.
        advice: How to repair it.
        needed: False if nothing reads it any longer.
    """

    path: str
    files: list[str]
    advice: str
    needed: bool = True


@dataclass
class Verification:
    """The result of `Store.verify`.

    Attributes:
        ok: Whether all that is in use is intact.
        checked: How many versions, tables, tags, runs and parts were checked.
        damaged: What was found.
    """

    checked: dict[str, int] = field(default_factory=dict)
    damaged: list[Damage] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(damage.needed for damage in self.damaged)

    def to_json(self) -> Document:
        return {"ok": self.ok, "checked": self.checked, "damaged": self.damaged}

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each damaged thing."""
        return Records(self.damaged).to_pandas()


class Verifier:
    """Checks a store's files against their digests."""

    def __init__(self, storage: Storage, tables: Tables) -> None:
        self._storage = storage
        self._tables = tables
        self._result = Verification()

    def verify(self, dataset: str | None, folders: list[str]) -> Verification:
        """Check everything, or one dataset, or only the versions below some folders."""
        names = [dataset] if dataset else self._tables.names()
        versions = [v for folder in folders or [dataset or ""] for v in list_versions(self._storage, folder)]
        self._check_versions(versions)
        if not folders:
            for name in names:
                self._check_dataset(name)
        if not dataset:
            self._check_runs()
            self._check_parts()
        return self._result

    def _check_versions(self, versions: list[Version]) -> None:
        from featurestore.util.progress import progress_bar

        found = {}
        with progress_bar("Verifying", sum(version.rows for version in versions)) as bar:
            for version in versions:
                with suppress(RemovedError):
                    if files := version.find_damage():
                        found[version] = files
                    _try_to(partial(version.record_damage, files))
                bar.update(version.rows)
        self._result.checked["versions"] = len(versions)
        for version, files in found.items():
            self._result.damaged.append(Damage(version.path, files, *self._advice(version)))

    def _advice(self, version: Version) -> tuple[str, bool]:
        key = version.key
        repair = f"Run `{repair_command(version, version.key.split)}`."
        try:
            features = list_features(self._storage, self._tables.get(key.dataset), version.reservation.line)
            if any(version.path == current.path for feature in features for current in feature.splits.values()):
                return repair, True
            if tags := Pins.read(self._storage).tags.get(version.path):
                return f"The tag @{tags[0].partition('@')[2]} needs it. Restore these files from a copy.", True
        except FstoreError:
            return repair, True
        return "Another version has taken its place. `fstore gc --keep-last 1` frees it.", False

    def _check_dataset(self, name: str) -> None:
        for age, reservation in enumerate(self._tables.reservations(name)):
            advice = f"Run `fstore dataset add {name_of(reservation)} FILE`." if age == 0 else "Restore it from a copy."
            needed = age == 0 or self._is_tagged(reservation.path)
            self._check("tables", reservation.path, partial(self._tables.check, reservation), advice, needed)
        for tag in tag_names(self._storage, name):
            advice = f"Restore it from a copy, or run `fstore rm @{tag}`."
            self._check("tags", tag_path(name, tag), partial(read_tag, self._storage, name, tag), advice)

    def _is_tagged(self, path: str) -> bool:
        try:
            return path in Pins.read(self._storage).tags
        except DamagedError:
            return True

    def _check_runs(self) -> None:
        runs = Runs(self._storage)

        def check(run: str) -> None:
            runs.load(run)
            for name in runs.files(run):
                runs.file(run, name)

        for run in runs.ids():
            self._check("runs", run_folder(run), partial(check, run), f"Run `fstore rm {run}`, and evaluate again.")

    def _check_parts(self) -> None:
        for part in self._parts():
            if not self._check("parts", part.path, part.check, "Its rows will be computed again.", needed=False):
                _try_to(part.set_damage_aside)

    def _parts(self) -> Iterator[Part]:
        entries = (entry for entry in self._storage.walk(PARTS) if entry.path.endswith(INDEX))
        return filter(None, (Part.load(self._storage, entry) for entry in entries))

    def _check(self, kind: str, path: str, check: Callable[[], object], advice: str, needed: bool = True) -> bool:
        self._result.checked[kind] = self._result.checked.get(kind, 0) + 1
        try:
            with suppress(RemovedError):
                check()
        except DamagedFileError as error:
            name = error.path.removeprefix(path).lstrip("/.")
            self._result.damaged.append(Damage(path, [name] if name else [], advice, needed))
            return False
        return True


def _try_to(write: Callable[[], None]) -> None:
    try:
        write()
    except StorageError as error:
        warn(f"The finding was not recorded. {error}")
