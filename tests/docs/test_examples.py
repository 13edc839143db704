"""The examples of the README, the manual and the docstrings run. `python` and `sh` blocks do; others are output."""

import inspect
import re
import shlex
import textwrap
from pathlib import Path

import pytest

import featurestore

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::featurestore.FstoreWarning")]

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^ *```(python|sh)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def pages():
    return {
        path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    }


def docstrings():
    found = {}
    for name in featurestore.__all__:
        member = getattr(featurestore, name)
        methods = vars(member).items() if inspect.isclass(member) else ()
        found[name] = inspect.getdoc(member) or ""
        found |= {
            f"{name}.{key}": inspect.getdoc(getattr(member, key)) or "" for key, value in methods if key[0] != "_"
        }
    return found


EXAMPLES = {name: blocks for name, text in (pages() | docstrings()).items() if (blocks := BLOCK.findall(text))}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run(name, folder, cli):
    store = featurestore.open("store")
    names = {"featurestore": featurestore, "store": store, "__name__": "__main__"}
    for language, block in EXAMPLES[name]:
        if language == "python":
            exec(compile(textwrap.dedent(block), name, "exec"), names)
            continue
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["fstore"]:
                cli(*(featurestore.list_runs(store)[0].id if word == "RUN" else word for word in words[1:]))
