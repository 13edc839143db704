"""Every vector that the store has under one fingerprint, for reuse by content."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from featurestore.errors import DamagedError
from featurestore.store.features.parts import INDEX, PARTS, Part, PartWriter, at_work
from featurestore.store.features.sources import Published, Search, Source, Uncut
from featurestore.store.features.versions import Version, load_version, version_reservations
from featurestore.store.features.writing import NewRows, write_version
from featurestore.store.io.blocks import fetch, reorder
from featurestore.store.io.documents import Document
from featurestore.store.io.publishing import ATTEMPTS, again_if_removed
from featurestore.store.io.storage import Storage
from featurestore.store.keys import Key
from featurestore.util.arrays.tokens import is_token_view
from featurestore.util.names import check_name

if TYPE_CHECKING:
    from featurestore.datasets import Contents, Dataset


class ReusableVectors:
    """The intact versions and the unpublished parts of a fingerprint.

    With `fresh`, those that exist now are ignored. It also finds what `beside` holds, which may be in another store,
    and the rows that were not truncated in `uncut`, which has another fingerprint.
    """

    def __init__(
        self,
        storage: Storage,
        fingerprint: str,
        fresh: bool = False,
        beside: "ReusableVectors | None" = None,
        uncut: "ReusableVectors | None" = None,
    ) -> None:
        self._beside = beside
        self._uncut = uncut
        self.fingerprint = check_name("fingerprint", fingerprint)
        self._storage = storage
        self._folder = f"{PARTS}/{fingerprint}"
        self._parts: dict[str, Part | None] = {}
        self._foreign: set[str] = set()  # versions with other fingerprints
        self._ignored: set[str] = set()
        if fresh:
            self._ignored = {source.path for source in self._sources()}

    def writer(self) -> PartWriter:
        return PartWriter(self._storage, self._folder)

    @again_if_removed
    def missing(self, digests: np.ndarray, views: Sequence[str]) -> np.ndarray:
        """True where a view has no stored vector and the content is not known to be unreadable."""
        return Search(self._sources(), digests, views).missing()

    @again_if_removed
    def gaps(self, digests: np.ndarray, views: Sequence[str]) -> tuple[np.ndarray, list[str]]:
        """What `missing` gives, and the views that any of those contents lack."""
        search = Search(self._sources(), digests, views)
        return search.missing(), search.missing_views()

    @again_if_removed
    def unreadable(self, digests: np.ndarray, view: str) -> dict[int, str]:
        """By position, why some of the digests have no vector."""
        search = self._search(digests, [view])
        return {index: search.reason(index) for index in np.flatnonzero(~search.found()).tolist()}

    @again_if_removed
    def read(self, digests: np.ndarray, views: Sequence[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """A few contents' vectors by view, with NaN for the unreadable; and which of them were truncated."""
        search = self._search(digests, views)
        found = np.flatnonzero(search.found())
        vectors = {}
        for view in views:
            vectors[view] = np.full((len(digests), search.width(view)), np.nan, np.float32)
            for places, rows in fetch(self._storage, search.pieces(view, found)):
                vectors[view][found[places]] = rows
        return vectors, search.truncated()

    def blocks(self, digests: np.ndarray, view: str) -> Iterator[np.ndarray]:
        """The vectors of readable contents, in order. A caller starts over if one is removed meanwhile."""
        search = self._search(digests, [view])
        if is_token_view(view):
            return search.tokens(self._storage, view, np.arange(len(digests))).columns()
        placed = fetch(self._storage, search.pieces(view, np.arange(len(digests))))
        return reorder(placed, len(digests), search.width(view))

    @again_if_removed
    def publish(
        self,
        key: Key,
        dataset: "Dataset",
        contents: "Contents",
        *,
        views: Sequence[str],
        default_view: str,
        recipe: Document,
        settings: Document,
        provenance: Document,
    ) -> Version:
        """Assemble the contents' vectors in table order as the key's next version.

        After a DamagedError, `missing` names what has to be computed again.
        """
        with at_work(self._storage, self._folder):
            search = self._search(contents.digests, views)
            try:
                return write_version(
                    self._storage,
                    key,
                    self._rows(search, contents, views),
                    fingerprint=self.fingerprint,
                    recipe=recipe,
                    settings=settings,
                    provenance=provenance,
                    default_view=default_view,
                    signature=contents.signature,
                    dataset_version=dataset.version,
                )
            except DamagedError:
                for source in search.used():
                    source.set_damage_aside()
                raise

    def part_bytes(self) -> int:
        """The size of what has been saved and not yet published."""
        return sum(entry.size for entry in self._storage.walk(self._folder))

    def release(self) -> None:
        """Drop the parts that are no longer needed."""
        self._storage.delete(path for part in self.spent_parts() for path in part.paths)

    @again_if_removed
    def spent_parts(self) -> list[Part]:
        """The parts whose contents all stand in later versions. An earlier one may be what a --force run replaces."""
        if not (parts := self._list_parts()):
            return []
        versions = sorted(self._list_versions(), key=_age)
        views = {view for part in parts for view in part.views}
        search = Search(versions, np.concatenate([part.digests for part in parts]), views)
        times = np.array([*(version.modified for version in versions), -np.inf])  # the last is for the owner -1
        published = {view: times[search.owners(view)] for view in views}
        unreadable = {name for version in versions for name in version.unreadable}
        spent = []
        end = 0
        for part in parts:
            rows = slice(end, end + len(part.digests))
            end = rows.stop
            superseded = all((published[view][rows] >= part.modified).all() for view in part.views)
            if superseded and unreadable.issuperset(part.unreadable):
                spent.append(part)
        return spent

    def _search(self, digests: np.ndarray, views: Sequence[str]) -> Search:
        """Find contents that have all been embedded, and refuse if some are missing."""
        # A listing is not atomic: it may pass a new version's place too early, and find the old one freed by `gc`.
        for _ in range(ATTEMPTS):
            search = Search(self._sources(), digests, views)
            count = int(search.missing().sum())
            if not count:
                return search
        raise DamagedError(f"{count:,} vectors are missing from the store. Run the command again to compute them.")

    def _rows(self, search: Search, contents: "Contents", views: Sequence[str]) -> NewRows:
        found = search.found()
        chosen = np.flatnonzero(found)
        skipped = dict(contents.skipped)
        unreadable = {}
        for index in np.flatnonzero(~found).tolist():
            name = contents.digests[index : index + 1].tobytes().hex()
            unreadable[name] = search.reason(index)
            skipped[str(contents.ids[index])] = unreadable[name]
        pooled = [view for view in views if not is_token_view(view)]
        vectors = {view: (search.width(view), fetch(self._storage, search.pieces(view, chosen))) for view in pooled}
        tokens = {view: search.tokens(self._storage, view, chosen) for view in views if view not in pooled}
        truncated = np.flatnonzero(search.truncated()[chosen]).tolist()
        return NewRows(contents.ids[chosen], contents.digests[chosen], vectors, skipped, unreadable, truncated, tokens)

    def _sources(self) -> list[Source]:
        # Parts are listed first: one that is released meanwhile then shows up as a version.
        sources: list[Source] = [*self._list_parts(), *self._list_versions()]
        sources += self._beside._sources() if self._beside else []
        sources += map(Uncut, self._uncut._sources()) if self._uncut else []
        return sorted((source for source in sources if source.path not in self._ignored), key=_age)

    def _list_parts(self) -> list[Part]:
        entries = [entry for entry in self._storage.walk(self._folder) if entry.path.endswith(INDEX)]
        new = [entry for entry in entries if entry.path not in self._parts]
        loaded = self._storage.map_small(lambda entry: Part.load(self._storage, entry), new)
        self._parts.update(zip((entry.path for entry in new), loaded, strict=True))
        self._parts = {entry.path: self._parts[entry.path] for entry in entries}
        return list(filter(None, self._parts.values()))

    def _list_versions(self) -> list[Published]:
        reservations = [
            reservation for reservation in version_reservations(self._storage) if reservation.path not in self._foreign
        ]
        versions = list(filter(None, self._storage.map_small(load_version, reservations)))
        self._foreign.update(version.path for version in versions if version.fingerprint != self.fingerprint)
        return [Published(version) for version in versions if version.fingerprint == self.fingerprint]


def _age(source: Source) -> float:
    return -source.modified
