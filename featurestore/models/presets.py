"""Named models. Presets are data: presets.toml, and the user's own file."""

import os
import tomllib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from featurestore.errors import InputError


@dataclass(frozen=True)
class Preset:
    """A field that is left out takes the default of the checkpoint's family."""

    name: str
    source: str
    about: str = ""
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
        found = [Preset(name, **entry) for name, entry in entries.items()]
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read the presets in {file}: {error}") from error
    except TypeError as error:
        names = ", ".join(entry.name for entry in fields(Preset)[2:])
        raise InputError(f"In {file}, give each [preset] a source, and otherwise only: {names}.") from error
    return {preset.name: _anchored(preset, file.parent) for preset in found}


def _anchored(preset: Preset, folder: Path) -> Preset:
    """A source that starts with a dot is a folder beside the presets file."""
    return replace(preset, source=str(folder / preset.source)) if preset.source.startswith(".") else preset
