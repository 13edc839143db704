"""Named models. Presets are data: presets.toml, and the user's own file."""

import os
import tomllib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, suggest


@dataclass(frozen=True)
class Preset:
    """A field that is left out takes the default of the checkpoint's family."""

    name: str
    source: str
    about: str = ""
    model_type: str | None = None  # what other weights must be, to go by this name
    precision: str | None = None
    template: str | None = None
    max_tokens: int | None = None
    image: dict[str, Any] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)  # embedded by default, where the dataset has them
    images_only: bool = False  # of a CLIP checkpoint, load the image tower alone


def presets(file: str | Path | None = None) -> dict[str, Preset]:
    """The built-in presets, and over them those of `file` or $FSTORE_PRESETS."""
    own = file or os.environ.get("FSTORE_PRESETS")
    return _read(Path(__file__).with_suffix(".toml")) | (_read(Path(own)) if own else {})


def _read(file: Path) -> dict[str, Preset]:
    try:
        entries = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read the presets in {file}: {error}") from error
    known = [entry.name for entry in fields(Preset)[1:]]
    for name, entry in entries.items():
        if not isinstance(entry, dict) or not isinstance(entry.get("source"), str):
            raise InputError(f"In {file}, write {name!r} as a [{name}] table with a source.")
        if unknown := [key for key in entry if key not in known]:
            raise InputError(f"In {file}, [{name}] has no field {unknown[0]!r}. {suggest(unknown[0], known)}")
    return {name: _anchored(Preset(name, **entry), file.parent) for name, entry in entries.items()}


def _anchored(preset: Preset, folder: Path) -> Preset:
    """A source that starts with a dot is a folder beside the presets file."""
    return replace(preset, source=str(folder / preset.source)) if preset.source.startswith(".") else preset
