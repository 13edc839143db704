"""Finding contents by their digests, among parts and published versions."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from featurestore.errors import DamagedError
from featurestore.store.features.faults import zero_rows
from featurestore.store.features.parts import Part, digests_from_hex
from featurestore.store.features.tokens import StoredTokens, ids_name, offsets_name
from featurestore.store.features.versions import Version
from featurestore.store.io.arrays import HOW_TO_REPAIR
from featurestore.store.io.blocks import Piece, grouped
from featurestore.store.io.documents import DamagedFileError, well_formed
from featurestore.store.io.storage import Storage
from featurestore.util.arrays.joins import KeyIndex
from featurestore.util.arrays.tokens import is_token_view

log = logging.getLogger(__name__)


class Published:
    """A version as a source of vectors, without the chunks that are known to be damaged."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self.path = version.path
        self.views = version.views
        self.modified = version.reservation.marks.get("published", version.reservation.marks.get("claim", 0.0))

    @property
    def digests(self) -> np.ndarray:
        return self.version.digests()  # not kept, since a store may have many large versions

    @property
    def truncated(self) -> np.ndarray:
        flags = np.zeros(self.version.rows, bool)
        flags[self.version.truncated_positions()] = True
        return flags

    @property
    def unreadable(self) -> dict[str, str]:
        try:
            return self.version.unreadable()
        except DamagedError:
            return {}

    def usable(self, view: str) -> np.ndarray:
        usable = np.ones(self.version.rows, bool)
        if not is_token_view(view):
            for start, stop in self._damaged_spans(view):
                usable[start:stop] = False
        elif self._damaged_spans(offsets_name(view)):
            usable[:] = False
        elif spans := self._damaged_spans(view) + self._damaged_spans(ids_name(view)):
            offsets = self.offsets(view)
            for start, stop in spans:
                usable[np.searchsorted(offsets, start, "right") - 1 : np.searchsorted(offsets, stop)] = False
        usable[zero_rows(self.version)] = False
        return usable

    def pieces(self, name: str, positions: np.ndarray, places: np.ndarray) -> Iterable[Piece]:
        return self.version.arrays[name].pieces(positions, places)

    def offsets(self, view: str) -> np.ndarray:
        offsets = self.version.arrays[offsets_name(view)].read()
        if offsets[0] != 0 or offsets[-1] != self.version.arrays[view].shape[0] or (np.diff(offsets) < 1).any():
            raise DamagedFileError(f"{self.path}/{offsets_name(view)}", HOW_TO_REPAIR)
        return offsets

    def data_type(self, view: str) -> str:
        return self.version.arrays[view].data_type

    def set_damage_aside(self) -> None:
        self.version.record_damage(self.version.find_damage())

    def _damaged_spans(self, name: str) -> list[tuple[int, int]]:
        """Where each of an array's damaged chunks starts and stops."""
        array = self.version.arrays[name]
        damaged = [index for index in range(array.chunk_count) if array.chunk_file(index) in self._damaged_files]
        return [(index * array.chunk_rows, (index + 1) * array.chunk_rows) for index in damaged]

    @cached_property
    def _damaged_files(self) -> set[str]:
        return self.version.damaged_files()


class Uncut:
    """A source without its truncated rows."""

    def __init__(self, source: "Source") -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def usable(self, view: str) -> np.ndarray:
        return self._source.usable(view) & ~self._source.truncated


Source = Part | Published | Uncut


class Search:
    """Where each of some digests has a vector for each view: in the first of the sources that holds one."""

    def __init__(self, sources: Sequence[Source], digests: np.ndarray, views: Iterable[str]) -> None:
        self.sources = sources
        self._distinct, self._inverse = np.unique(np.asarray(digests, "S16"), return_inverse=True)
        self._index = KeyIndex(self._distinct)
        count = len(self._distinct)
        self._owners = {view: np.full(count, -1, np.int32) for view in views}
        self._positions = {view: np.zeros(count, np.int64) for view in self._owners}
        self._truncated = np.zeros(count, bool)
        self._reasons: dict[int, str] = {}
        self._n_missing = dict.fromkeys(self._owners, count)
        for number, source in enumerate(sources):
            if not any(self._n_missing.values()):
                break
            try:
                self._look_in(number, source)
            except DamagedError as error:
                log.debug("Nothing is reused from %s: %s", source.path, error)

    def owners(self, view: str) -> np.ndarray:
        """For each digest, the index of its source, or -1."""
        return self._owners[view][self._inverse]

    def found(self) -> np.ndarray:
        """True where every view has a vector."""
        return np.all([np.ones_like(self._truncated), *(owners >= 0 for owners in self._owners.values())], 0)[
            self._inverse
        ]

    def missing_views(self) -> list[str]:
        """The views that some readable content lacks."""
        readable = np.ones(len(self._distinct), bool)
        readable[list(self._reasons)] = False
        return [view for view, owners in self._owners.items() if (owners[readable] < 0).any()]

    def missing(self) -> np.ndarray:
        return ~self.found() & ~np.isin(self._inverse, list(self._reasons))

    def truncated(self) -> np.ndarray:
        return self._truncated[self._inverse]

    def reason(self, index: int) -> str:
        """Why a digest that is neither found nor missing has no vector."""
        return self._reasons[self._inverse[index]]

    def width(self, view: str) -> int:
        """That of the vectors found, since a model's towers may differ in width. 0 if no source has the view."""
        owners = self._owners[view]
        sources = [self.sources[owners.max()]] if (owners >= 0).any() else self.sources
        return next((source.views[view] for source in sources if source.views.get(view)), 0)

    def pieces(self, view: str, chosen: np.ndarray) -> Iterator[Piece]:
        """The vectors of the chosen digests, placed in the order of choice."""
        distinct = self._inverse[chosen]
        for number, places in grouped(self._owners[view][distinct]):
            yield from self.sources[number].pieces(view, self._positions[view][distinct[places]], places)

    def tokens(self, storage: Storage, view: str, chosen: np.ndarray) -> StoredTokens:
        """The tokens of the chosen digests, in the order of choice."""
        distinct = self._inverse[chosen]
        rows = (self._owners[view][distinct], self._positions[view][distinct])
        return StoredTokens(storage, view, self.width(view), self.sources, *rows)

    def used(self) -> list[Source]:
        numbers = np.unique(np.concatenate(list(self._owners.values())))
        return [self.sources[number] for number in numbers if number >= 0]

    def _look_in(self, number: int, source: Source) -> None:
        with well_formed(source.path):
            reasons = list(source.unreadable.values())
            for position, index in zip(*self._match(digests_from_hex("".join(source.unreadable))), strict=True):
                self._reasons.setdefault(index, reasons[position])
        views = [view for view in source.views if self._n_missing.get(view)]
        if not views:
            return
        (positions, indices) = self._match(source.digests)
        truncated = source.truncated
        for view in views:
            new = (self._owners[view][indices] < 0) & source.usable(view)[positions]
            gained, first = np.unique(indices[new], return_index=True)
            self._owners[view][gained] = number
            self._positions[view][gained] = positions[new][first]
            self._truncated[gained] = truncated[positions[new][first]]
            self._n_missing[view] -= len(gained)

    def _match(self, digests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the digests that are wanted, and their indices among the distinct wanted ones."""
        indices = self._index.positions_of(digests)
        positions = np.flatnonzero(indices >= 0)
        return positions, indices[positions]
