"""Deleting safely: what `rm` and `gc` share."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, field, replace

from featurestore.errors import DamagedError, NotFoundError
from featurestore.store.catalog.pins import pinned_paths
from featurestore.store.catalog.runs import Runs
from featurestore.store.catalog.tags import TAGS, read_tag, tag_names
from featurestore.store.io.documents import Document
from featurestore.store.io.publishing import Claim
from featurestore.store.io.storage import Entry, Storage


@dataclass(frozen=True)
class Item:
    """Something to free. It has a claim if it is a version, whole or not."""

    path: str
    kind: str
    files: list[Entry] = field(repr=False)
    claim: Claim | None = field(default=None, repr=False)

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    def to_json(self) -> Document:
        return {"path": self.path, "kind": self.kind, "bytes": self.bytes}


@dataclass(frozen=True)
class Cleanup:
    """What was freed, or would be if `done` is false. `kept` says what was spared, and why."""

    items: list[Item]
    kept: list[str] = field(default_factory=list)
    done: bool = False

    @property
    def bytes(self) -> int:
        return sum(item.bytes for item in self.items)

    def to_json(self) -> Document:
        return {"items": self.items, "bytes": self.bytes, "kept": self.kept, "done": self.done}


Confirm = Callable[[Cleanup], bool]


@dataclass(frozen=True)
class Pins:
    """For each pinned table or version, the tags and the runs that need it."""

    tags: dict[str, list[str]]
    runs: dict[str, list[str]]

    @classmethod
    def read(cls, storage: Storage, without: Collection[str] = ()) -> "Pins":
        """`without` has the ids of runs, and the tags as DATASET@NAME, that don't count."""
        runs, tags = Runs(storage), [(d, name) for d in storage.folders(TAGS) for name in tag_names(storage, d)]
        loaders: dict[str, Callable[[str], Document]] = dict.fromkeys(runs.ids(), runs.load)
        loaders |= {f"{d}@{name}": lambda pin: asdict(read_tag(storage, *pin.split("@"))) for d, name in tags}

        def needs(pin: str) -> list[str]:
            try:
                return [] if pin in without else pinned_paths(loaders[pin](pin))
            except NotFoundError:
                return []  # removed since the listing
            except DamagedError as error:
                word = pin[max(0, pin.find("@")) :]
                raise DamagedError(
                    f"{word} is damaged, so what it needs is unknown. Restore it, or run `fstore rm {word}` first."
                ) from error

        pins = cls(defaultdict(list), defaultdict(list))
        for pin, paths in zip(loaders, storage.map_small(needs, loaders), strict=True):
            for path in paths:
                (pins.tags if "@" in pin else pins.runs)[path].append(pin)
        return cls(dict(pins.tags), dict(pins.runs))


def version_items(storage: Storage, claims: Iterable[Claim], kind: str) -> list[Item]:
    return list(storage.map_small(lambda claim: Item(claim.path, kind, storage.walk(claim.path), claim), claims))


def carry_out(
    storage: Storage, plan: Callable[[], Cleanup], *, dry_run: bool, confirm: Confirm | None, runs_count: bool = True
) -> Cleanup:
    """Plan, ask, and free. With `runs_count` false, only tags protect a feature's versions."""
    cleanup = plan()
    if dry_run or (cleanup.items and confirm and not confirm(cleanup)):
        return cleanup
    if cleanup.items and confirm:  # the store may have changed while the user was thinking
        agreed = {item.path for item in cleanup.items}
        cleanup = replace(cleanup, items=[item for item in plan().items if item.path in agreed])

    loose = [item for item in cleanup.items if not item.claim]
    storage.delete(file.path for item in loose for file in item.files)
    claims = [item.claim for item in cleanup.items if item.claim]
    freed: set[str] = set()
    # Fencing an unfinished version makes a file, for which a full disk has room only once the others are freed.
    for batch in ([claim for claim in claims if not claim.is_open], [claim for claim in claims if claim.is_open]):
        withdrawn = _withdraw(storage, batch, runs_count)
        storage.each(_erase, withdrawn)
        freed.update(claim.path for claim in withdrawn)
    return replace(cleanup, items=[item for item in cleanup.items if not item.claim or item.path in freed], done=True)


def _withdraw(storage: Storage, claims: list[Claim], runs_count: bool) -> list[Claim]:
    """Mark the claims as removed, except those that were published or pinned since the plan was made."""
    claims = [claim for claim in claims if not claim.is_open or claim.fence()]
    fresh = [claim for claim in claims if "removed" not in claim.marks]
    spared = {claim.path for claim in fresh}
    try:
        storage.each(Claim.mark_removed, fresh)
        pins = Pins.read(storage) if fresh else Pins({}, {})
        spared &= {*pins.tags, *(path for path in pins.runs if runs_count or path.startswith("_fstore/"))}
    finally:
        storage.each(Claim.unmark_removed, [claim for claim in fresh if claim.path in spared])
    return [claim for claim in claims if claim.path not in spared]


def _erase(claim: Claim) -> None:
    # The empty manifest of a claim that was never published stays, as the fence against its writer.
    fence = None if "published" in claim.marks else claim.manifest_path
    files = [entry.path for entry in claim.storage.walk(claim.path) if entry.size or entry.path != fence]
    claim.storage.delete([*files, claim.mark_path("damaged")])
