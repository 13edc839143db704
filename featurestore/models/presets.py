"""Named models. Presets are data: presets.toml, and the user's own file."""

import os
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, reason_of
from featurestore.util.arguments import public
from featurestore.util.schema import located, parse


@dataclass(frozen=True)
class Preset:
    """A named checkpoint with its defaults. A field that isn't set takes the default of the checkpoint's family.

    Attributes:
        name: What `--model` calls it.
        source: A hub id or a folder.
        about: A line for `fstore models`.
        model_type: The `model_type` that other weights must have to go by this name.
        precision: The default precision.
        template: The default prompt.
        max_tokens: The default length limit.
        image: Overrides of the image processor's settings.
        inputs: The inputs that are embedded by default, where the dataset has them.
        images_only: Whether to load only the image tower of a CLIP checkpoint.
        lowercase: Whether to lowercase texts, for a model that was trained so and whose tokenizer doesn't.
    """

    name: str
    source: str
    about: str = ""
    model_type: str | None = None
    precision: str | None = None
    template: str | None = None
    max_tokens: int | None = None
    image: dict[str, Any] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    images_only: bool = False
    lowercase: bool = False


@public
def presets(file: str | Path | None = None) -> dict[str, Preset]:
    """List the named models: the built-in presets, and your own, which replace those of the same name.

    Args:
        file: A TOML file of your own presets. By default, the one that `$FSTORE_PRESETS` names, if any.

    Returns:
        Each preset, by its name.

    Example:
        ```python
        featurestore.presets()["minilm"].source
        ```
    """
    own = file or os.environ.get("FSTORE_PRESETS")
    return _read(Path(__file__).with_suffix(".toml")) | (_read(Path(own)) if own else {})


def _read(file: Path) -> dict[str, Preset]:
    try:
        entries = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read the presets in {file}: {reason_of(error)}.") from error
    found = {}
    for name, entry in entries.items():
        with located(f"In {file}, [{name}]"):
            found[name] = _parse_preset(name, entry, file.parent)
    return found


def _parse_preset(name: str, entry: Any, folder: Path) -> Preset:
    """Check one entry of a presets file. A source that starts with a dot is relative to `folder`."""
    if not isinstance(entry, dict) or "name" in entry:
        raise InputError("Write a preset as a table with a source, and its name only in the table's header.")
    preset = parse(Preset, entry | {"name": name})
    if preset.source.startswith("."):
        return replace(preset, source=str(folder / preset.source))
    return preset
