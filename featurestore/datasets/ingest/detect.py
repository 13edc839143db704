"""Choose each column's role: what the user names, else what the last version used, else what it looks like."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore.datasets import limits, vocabulary
from featurestore.datasets.cells import is_s3, is_url
from featurestore.datasets.images.decoding import looks_like_image
from featurestore.datasets.images.finding import ImageFolder
from featurestore.datasets.ingest.not_text import is_binary, other_content
from featurestore.datasets.labels.giveaways import ROWS_PER_VALUE, gives_away
from featurestore.datasets.labels.sets import holds_flags
from featurestore.datasets.readers.source import Source
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table
from featurestore.errors import InputError, suggest, warn
from featurestore.util.names import check_name, slug, usual_split

Samples = dict[str, list[str | bytes]]
_UNNAMED = re.compile(r"(unnamed|index_level)_\d+")
_IMAGE_ID_NAME = re.compile(
    r"(.*[_.-])?(id|uid|uuid|guid|name|file|filename|fname)|id_.*|(image|img|photo|picture)_?id"
)
_PLAIN_IMAGE_NAME = re.compile(r"(image|img|photo|picture)(_?name)?")
_TRIED_IDS = 20
_DECIMAL = re.compile(r"-?\d+[.,]\d*[1-9]\d*")
_KEY_NAME = re.compile(r"(.*[_.-])?(id|ids|idx|index|url|link)|unnamed_\d+|column_1|index_level_\d+")
_NO_WORDS = re.compile(r"(?=.*\d)[\d\s.,:;/+%$€£()\[\]tze-]+|true|false|[\da-f-]{24,}|(https?|s3)://\S+")
_STANDS_FOR_NOTHING = {"na", "n/a", "nan", "null", "none", "-"}


def choose_roles(
    sources: Sequence[Source], named: dict[str, str | Sequence[str] | None], earlier: Roles | None, append: bool = False
) -> Roles:
    """Give each column its role. `named` has the user's choices: None or () for no choice, "" for no column."""
    samples = _samples(sources)
    given = {role: _slugs(value) for role, value in named.items() if value not in (None, (), [])}
    _check_exist(given, sources, samples, "")
    dropped = _dropped(given, earlier)
    given.pop("drop", None)
    if earlier:
        inherited = _inherited(earlier, given, dropped)
        # Appended rows may be unlabelled, and a file that is given for a split needs no column for it.
        optional = ["label", "group"] if append else []
        if all(source.split for source in sources):
            optional.append("split")
        needed = {role: columns for role, columns in inherited.items() if role not in optional}
        _check_exist(needed, sources, samples, ", which the last version used")
        given |= inherited
    image_ids = {source.image_ids for source in sources if source.image_ids}
    for role in (*Roles.SINGLE, "image", "text"):
        taken = {*_taken(given), *dropped}
        if role in ("image", "text") and image_ids:
            given.setdefault("image", ("image",))
            taken |= image_ids
        free = {name: cells for name, cells in samples.items() if name not in taken}
        if role not in given and (found := _detect(role, free)):
            given[role] = found
    indicators = given["label"] if len(given.get("label", ())) > 1 else ()
    if indicators:
        given["label"] = ()
    single: dict[str, Any] = {role: "".join(given[role]) for role in Roles.SINGLE if role in given}
    roles = Roles(
        **single, text=given.get("text", ()), image=given.get("image", ()), indicators=indicators, dropped=dropped
    )
    _check(roles, sources, samples)
    return with_kept(roles, sources, earlier, append)


def find_image_ids(source: Source, folder: ImageFolder) -> None:
    """If a table has no images but a column of ids that name files in the folder, make those its images."""
    samples = _samples([source])
    if any(_holds_images(name, cells) for name, cells in samples.items()):
        return
    names = [name for name in samples if vocabulary.IMAGE.search(name) or _IMAGE_ID_NAME.fullmatch(name)]
    # A row's number may be an image's name by chance, so columns that speak of images come first.
    names.sort(key=lambda name: not any(word in name for word in ("image", "img", "photo", "picture", "file")))
    for name in ["image"] if "image" in samples else names:
        if _mostly([bool(folder.find(str(cell))) for cell in samples[name][:_TRIED_IDS]], otherwise=False):
            source.show_as_images(name)
            return


def with_kept(roles: Roles, sources: Sequence[Source], earlier: Roles | None, append: bool) -> Roles:
    """The roles with every other column kept, except those that are dropped, have no name, or hold files' bytes."""
    used = {*(getattr(roles, role) for role in Roles.SINGLE), *roles.content}
    samples = _samples(sources)
    unnamed = {name for source in sources for name, typed in source.typed.items() if _is_unnamed(typed)}
    others = [name for name in samples if name not in used and name not in unnamed]
    others = [name for name in others if not any(map(is_binary, samples[name]))]
    old = [name for name in earlier.kept if append or name in others] if earlier else []
    kept = dict.fromkeys([*old, *others, *roles.indicators])
    return replace(roles, kept=tuple(name for name in kept if name not in roles.dropped))


def _is_unnamed(typed: str) -> bool:
    return not slug(typed) or bool(_UNNAMED.fullmatch(slug(typed)))


def _dropped(given: dict[str, tuple[str, ...]], earlier: Roles | None) -> tuple[str, ...]:
    """The columns not to store: those named, or else the last version's that have not been given a role since."""
    with_role = {name for role, names in given.items() if role != "drop" for name in names}
    if both := with_role.intersection(given.get("drop", ())):
        raise InputError(f"The column {min(both)!r} can't be dropped and have a role. Name it once.")
    return given.get("drop", tuple(name for name in (earlier.dropped if earlier else ()) if name not in with_role))


def without_leaks(roles: Roles, table: Table) -> Roles:
    """Drop text columns that only restate the label: a few values, each of which tells it."""
    labels = table.text_digests("label")
    classes = len(np.unique(labels[labels != b""])) if set(roles.text) - vocabulary.TEXT else 0
    for column in roles.text:
        if classes < 2 or column in vocabulary.TEXT or len(roles.content) == 1:
            continue
        cells = table.digests(column)
        known = (labels != b"") & (cells != b"")
        if len(np.unique(cells[known])) > min(3 * classes, known.sum() // ROWS_PER_VALUE):
            continue
        if gives_away(roles.task or "classes", table.column("label").filter(known).to_pylist(), cells[known]):
            _warn_no_input(column, "gives the label away")
            roles = replace(roles, text=tuple(name for name in roles.text if name != column))
    return roles


def _samples(sources: Sequence[Source]) -> Samples:
    samples: Samples = {}
    for source in sources:
        for column, cells in zip(source.columns, zip(*source.head, strict=True), strict=True):
            samples.setdefault(column, []).extend(filter(None, (cell.strip() for cell in cells[:500])))
    return samples


def _slugs(value: str | Sequence[str] | None) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value or ()
    return tuple(dict.fromkeys(slug(name) or name for name in names if name))


def _taken(given: dict[str, tuple[str, ...]]) -> set[str]:
    """The columns that can have no further role. A claim may be the group, or an image the id, and still be shown."""
    return {
        name
        for role, names in given.items()
        for name in names
        if role not in ("id", "group") or not (name in vocabulary.TEXT or vocabulary.IMAGE.search(name))
    }


def _inherited(
    earlier: Roles, given: dict[str, tuple[str, ...]], dropped: tuple[str, ...]
) -> dict[str, tuple[str, ...]]:
    taken = {*_taken(given), *dropped}
    kept = {role: getattr(earlier, role) for role in (*Roles.SINGLE, "text", "image") if role not in given}
    if earlier.indicators and "label" in kept:
        kept["label"] = earlier.indicators
    return {
        role: tuple(column for column in _slugs(value) if column not in taken)
        for role, value in kept.items()
        if value is not None
    }


def _check_exist(roles: dict[str, tuple[str, ...]], sources: Sequence[Source], samples: Samples, why: str) -> None:
    for role, columns in roles.items():
        for column in columns:
            if column not in samples:
                fix = f" Name the {role} column with --{role}, or give --{role} '' for none." if why else ""
                raise InputError(f"{sources[0].path} has no column {column!r}{why}. {suggest(column, samples)}{fix}")


def _detect(role: str, free: Samples) -> tuple[str, ...]:
    if role == "image":
        return tuple(name for name, cells in free.items() if _holds_images(name, cells))
    if role == "text":
        return tuple(name for name, cells in free.items() if _holds_text(name, cells))
    if sure := [name for name in vocabulary.SURE[role] if name in free]:
        return (sure[0],)
    likely = tuple(name for name in vocabulary.LIKELY[role] if free.get(name) and _could_be(role, free[name]))
    if len(likely) > 1:
        raise InputError(f"The {role} could be in {' or '.join(map(repr, likely))}. Say which, with --{role} COLUMN.")
    if role == "label" and not likely:
        return _indicators(free) or _score(free)
    return likely


def _indicators(free: Samples) -> tuple[str, ...]:
    """The 0/1 columns, if they are clearly labels: side by side, and three or more or else beside one other column."""
    names = [name for name in free if not _KEY_NAME.fullmatch(name) and name not in vocabulary.SURE["group"]]
    flags = [name for name in names if holds_flags(list(map(str, free[name])))]
    if len(flags) < 2 or names.index(flags[-1]) - names.index(flags[0]) >= len(flags):
        return ()
    return tuple(flags) if len(flags) > 2 or len(names) == 3 else ()


def _score(free: Samples) -> tuple[str, ...]:
    scores = (name for name in vocabulary.SCORES if any(_DECIMAL.fullmatch(str(cell)) for cell in free.get(name, ())))
    return tuple(scores)[:1]


def _could_be(role: str, cells: list[str | bytes]) -> bool:
    if role == "split":
        return all(usual_split(str(cell)) for cell in cells)
    return all(len(cell) <= limits.LABEL_CHARACTERS for cell in cells)


def _holds_images(name: str, cells: list[str | bytes]) -> bool:
    named_so = bool(vocabulary.IMAGE.search(name))

    def is_image(cell: str | bytes) -> bool:
        if isinstance(cell, bytes):
            return named_so or (is_binary(cell) and looks_like_image(cell))
        if cell.lower().partition("?")[0].endswith(vocabulary.IMAGE_ENDINGS):
            return True
        if _PLAIN_IMAGE_NAME.fullmatch(name) and re.fullmatch(r"(?=.*\d)(?=.*[a-zA-Z])[\w-]+", cell):
            return True  # an id, such as ISIC_0015719
        return named_so and (is_url(cell) or is_s3(cell) or ("/" in cell and " " not in cell))

    return _mostly([is_image(cell) for cell in _meaningful(cells)], otherwise=named_so)


def _holds_text(name: str, cells: list[str | bytes]) -> bool:
    """Whether a column is a text input. It warns of one that a user might expect to be."""
    meaningful = _meaningful(cells)
    if name not in vocabulary.TEXT:
        if vocabulary.LEAKING.search(name):
            _warn_no_input(name, "may give the label away")
            return False
        if name in Roles.SINGLE or _KEY_NAME.fullmatch(name) or (name.startswith("column_") and not cells):
            return False
        if not _mostly([not _NO_WORDS.fullmatch(str(cell[:200]).lower()) for cell in meaningful], otherwise=True):
            return False
    if content := other_content(name, meaningful):
        _warn_no_input(name, f"holds {content}")
    return not content


def _warn_no_input(column: str, reason: str) -> None:
    warn(f"The column {column!r} {reason}, so it is no input. Name it with --text to keep it.")


def _meaningful(cells: list[str | bytes]) -> list[str | bytes]:
    return [cell for cell in cells if len(cell) > 4 or cell.lower() not in _STANDS_FOR_NOTHING]


def _mostly(votes: list[bool], otherwise: bool) -> bool:
    return 2 * sum(votes) >= len(votes) if votes else otherwise


def _check(roles: Roles, sources: Sequence[Source], samples: Samples) -> None:
    if not roles.content:
        raise InputError(
            f"{sources[0].path} seems to have no text or image column. "
            f"Name one with --text or --image: {', '.join(list(samples)[:20])}.\n"
            "If a column holds the names of images with no file ending, give --image-folder DIR."
        )
    for column in roles.content:
        check_name("column", column)
        if column in roles.label_columns or roles.content.count(column) > 1:
            raise InputError(
                f"The column {column!r} can't be {roles.kind(column)} and have another role. Name it once."
            )
    unsplit = [source.path for source in sources if not source.split and roles.split not in source.columns]
    if 0 < len(unsplit) < len(sources):
        raise InputError(f"{unsplit[0]} has no split, while other files do. Give it one, as in train={unsplit[0]}.")
    for source in sources:
        if roles.id and roles.id not in source.columns:
            raise InputError(
                f"{source.path} has no column {roles.id!r}, as the other files do. Add it, or give --id ''."
            )
        if not set(roles.content) & set(source.columns):
            raise InputError(f"{source.path} has none of the columns {', '.join(roles.content)}. Rename its columns.")
        used = filter(None, (*roles.label_columns, roles.group, *roles.content))
        missing = [name for name in used if name not in source.columns]
        if missing:
            warn(f"{source.path} has no column {' or '.join(map(repr, missing))}, so its rows have none.")
