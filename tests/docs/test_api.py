"""Every public function spells out what it takes, and says what it does."""

import inspect
import re
from pathlib import Path

import click
import pytest

import featurestore
from featurestore import errors
from featurestore.cli import main

MEMBERS = {name: getattr(featurestore, name) for name in featurestore.__all__}
FUNCTIONS = {name: member for name, member in MEMBERS.items() if inspect.isfunction(member)}
FOR_THE_ENGINE = ("latest", "model_settings", "all_model_settings", "save_model_settings", "reusable")
FOR_THE_ENGINE += ("stored_names", "feature_name")
STORE_METHODS = inspect.getmembers(featurestore.Store, inspect.isfunction)
FUNCTIONS |= {
    f"Store.{name}": method for name, method in STORE_METHODS if name[0] != "_" and name not in FOR_THE_ENGINE
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_every_keyword_and_has_an_example(name):
    text = inspect.getdoc(FUNCTIONS[name])
    parameters = [each for each in inspect.signature(FUNCTIONS[name]).parameters.values() if each.name != "self"]
    assert not [each.name for each in parameters if each.kind is each.VAR_KEYWORD]
    assert not [each.name for each in parameters if not re.search(rf"^ +\*?{each.name}:", text, re.MULTILINE)]
    assert "```python" in text


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_mistyped_keyword_is_named(name):
    with pytest.raises(featurestore.InputError, match="no keyword 'datset'"):
        FUNCTIONS[name](datset="claims")


def test_errors_are_exported_and_an_input_error_is_a_value_error():
    kinds = {name for name, kind in vars(errors).items() if inspect.isclass(kind) and issubclass(kind, Exception)}
    assert kinds <= set(MEMBERS)
    assert issubclass(featurestore.InputError, ValueError)
    assert re.fullmatch(r"\d+\.\d+\.\d+", featurestore.__version__)


def options(command):
    yield from (each for each in command.params if isinstance(each, click.Option))
    for inner in getattr(command, "commands", {}).values():
        yield from options(inner)


def test_each_flag_in_a_message_reads_as_a_keyword_that_python_has():
    flags = {flag: option for option in options(main) for flag in option.opts + option.secondary_opts}
    keywords = {name for function in FUNCTIONS.values() for name in inspect.signature(function).parameters}
    package = Path(featurestore.__file__).parent
    sources = [path.read_text(encoding="utf-8") for path in package.rglob("*.py") if path.parent.name != "cli"]
    outside_commands = re.sub(r"`[^`\n]*`|#.*", "", "\n".join(sources))
    wrong = {}
    for flag in set(re.findall(r"(?<=[ \"(])--[a-z][a-z-]*", outside_commands)) & set(flags):
        keyword, _, value = errors.for_reader(flag).strip("`").partition("=")
        if keyword not in keywords or (flags[flag].is_flag and not value):
            wrong[flag] = keyword
    assert wrong == {}
