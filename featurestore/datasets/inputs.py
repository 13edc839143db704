"""Inputs: the ordered lists of columns that a model is shown."""

from collections.abc import Mapping, Sequence

from featurestore.datasets.roles import Roles
from featurestore.errors import InputError, suggest
from featurestore.util.names import check_name, slug

MULTIMODAL = {
    "mm_claim": ("claim_image", "claim"),
    "mm_evidence": ("evidence_image", "evidence"),
    "mm_text": ("claim", "evidence"),
    "mm_image": ("claim_image", "evidence_image"),
}


def built_in(columns: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Each column under its own name, and the `mm_*` inputs whose columns are there."""
    inputs = {column: (column,) for column in columns}
    joined = {name: parts for name, parts in MULTIMODAL.items() if name not in inputs and set(parts) <= set(columns)}
    return {**inputs, **joined}


def checked(name: str, typed: Sequence[str], roles: Roles) -> tuple[str, ...]:
    """The columns of an input that a user defines."""
    parts = tuple(slug(column) for column in typed)
    if not parts:
        raise InputError(f"The input {name!r} names no column. Write it as {name}=COLUMN,COLUMN.")
    for part in parts:
        if part not in roles.showable:
            raise InputError(f"The dataset has no text or image column {part!r}. {suggest(part, roles.showable)}")
    if (fixed := built_in(roles.content).get(check_name("input", name), parts)) != parts:
        raise InputError(f"The input {name!r} already stands for {', '.join(fixed)}. Give yours another name.")
    return parts


def defined(inputs: Mapping[str, Sequence[str]], roles: Roles) -> dict[str, Sequence[str]]:
    """The inputs that a user defined. The others end when their column is no longer a text or an image."""
    fixed = built_in(roles.content)
    return {name: parts for name, parts in inputs.items() if fixed.get(name) != tuple(parts)}


def still_possible(inputs: Mapping[str, Sequence[str]], roles: Roles) -> dict[str, tuple[str, ...]]:
    """The built-in inputs, and those of `inputs` whose columns remain."""
    fixed = built_in(roles.content)
    columns = roles.showable
    kept = {name: tuple(parts) for name, parts in inputs.items() if name not in fixed and set(parts) <= set(columns)}
    return fixed | kept
