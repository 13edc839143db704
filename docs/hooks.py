"""MkDocs hooks: the pages that live at the top of the repository, and the list of the API's names."""

import inspect
import re
from pathlib import Path

from mkdocs.structure.files import File

import featurestore

ROOT = Path(__file__).parents[1]
TOP_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}


def on_files(files, config):
    for source, page in TOP_PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **_):
    for source, page in TOP_PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)?{source}", f"]({page}", markdown)
    return markdown.replace("<!-- every public name -->", _api())


def _api():
    sections = {"Functions": [], "Classes and results": [], "Errors and warnings": []}
    for name in featurestore.__all__:
        member = getattr(featurestore, name)
        if inspect.isclass(member):
            section = "Errors and warnings" if issubclass(member, Exception) else "Classes and results"
        elif callable(member):
            section = "Functions"
        else:
            continue
        sections[section].append(f"::: {member.__module__}.{member.__name__}")
    return "\n\n".join(block for title, entries in sections.items() for block in (f"## {title}", *entries))
