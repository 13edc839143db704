"""The inputs that a job embeds: those that were asked for, with the columns that the model's prompt names."""

import logging
from collections.abc import Mapping, Sequence

from featurestore.datasets import Dataset
from featurestore.engine.targets import listed
from featurestore.errors import InputError, suggest
from featurestore.models.prompts.template import columns_of
from featurestore.models.settings import ModelSettings
from featurestore.util.names import slug

log = logging.getLogger(__name__)

AskedInputs = str | Sequence[str] | Mapping[str, Sequence[str]]


def with_inputs(dataset: Dataset, asked: AskedInputs, settings: ModelSettings) -> tuple[Dataset, list[str]]:
    """The dataset with any inputs that are defined here, and the names of those to embed. No names means all.

    Under a prompt that names columns, an input starts with those. One that doesn't gives way to one that does.
    """
    names, defined = _parsed(asked)
    extended = dataset.with_inputs(defined) if defined else dataset
    if not columns_of(settings.recipe.template):
        return extended, names
    _check_columns(dataset, settings.recipe.template)
    inputs = {}
    for name, columns in ({name: extended.columns(name) for name in names} or _usual(dataset, settings)).items():
        is_for_image_tower = settings.traits.tower_for([dataset.roles.kind(each) for each in columns]) == "image"
        shown = columns if is_for_image_tower else _shown(dataset, settings.recipe.template, name, columns)
        is_new = name in defined and name not in dataset.inputs
        own_name = name if name and (is_new or shown in (columns, dataset.inputs.get(name))) else _name(dataset, shown)
        if name and own_name != name:
            log.info("With the columns that the prompt names, %s is stored as %s.", name, own_name)
        inputs[own_name] = shown
    return dataset.with_inputs(inputs), list(inputs)


def _parsed(asked: AskedInputs) -> tuple[list[str], dict[str, Sequence[str]]]:
    """The inputs' names, and the columns of those that are defined, as in `NAME=COL,COL`."""
    if isinstance(asked, Mapping):
        return list(asked), dict(asked)
    parts = [text.partition("=") for text in listed(asked)]
    defined: dict[str, Sequence[str]] = {
        name.strip(): [column.strip() for column in columns.split(",")] for name, sign, columns in parts if sign
    }
    return [name.strip() for name, _, _ in parts], defined


def _check_columns(dataset: Dataset, template: str) -> None:
    for column in columns_of(template):
        if column in dataset.roles.label_columns:
            raise InputError(f"The prompt names {column!r}, which would show the model each row's label. Remove it.")
        if column in dataset.image_columns:
            raise InputError(f"A prompt can't name an image column. Write {{image}}, and give --input '{column}'.")
        if dataset.column_name(column) not in dataset.roles.showable:
            raise InputError(f"The prompt names {column!r}, which holds ids, splits or groups. Add it with --text too.")


def _usual(dataset: Dataset, settings: ModelSettings) -> dict[str, tuple[str, ...]]:
    """What to show beside the named columns, where no input is asked for. An input with no name yet has ""."""
    template = settings.recipe.template
    named = columns_of(template)
    images = dataset.image_columns if "{image}" in template else ()
    if "{text}" not in template:
        return {"": (*named, *images)}
    others = [column for column in dataset.text_columns if column not in named]
    if len(others) != 1 and "text" not in others:
        raise InputError(f"Say what the prompt's {{text}} stands for, with --input. {suggest('', others)}")
    return {"": (*named, *images, others[0] if len(others) == 1 else "text")}


def _shown(dataset: Dataset, template: str, name: str, columns: Sequence[str]) -> tuple[str, ...]:
    """The prompt's columns, and then an input's others."""
    named = columns_of(template)
    others = [column for column in columns if column not in named]
    texts = [column for column in others if column not in dataset.image_columns]
    if texts and "{text}" not in template:
        raise InputError(f"The prompt has no place for {texts[0]!r}, of the input {name!r}. Name it, or add {{text}}.")
    if not others and "{text}" in template:
        raise InputError(f"The prompt names all of the input {name!r}, which leaves its {{text}} empty. Remove that.")
    return (*named, *others)


def _name(dataset: Dataset, columns: tuple[str, ...]) -> str:
    name = slug("_".join(columns))
    if dataset.inputs.get(name, columns) != columns:
        raise InputError(f"The input {name!r} has other columns. Name a new one: --input 'NAME={','.join(columns)}'.")
    return name
