"""fstore tag | verify | rm | gc"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import featurestore
from featurestore.cli.browse import moment, size, split_option
from featurestore.cli.common import dataset_option, emit, json_option, store_option, table
from featurestore.cli.root import fstore
from featurestore.util.plain_text import printable

if TYPE_CHECKING:
    from featurestore.store.upkeep.deleting import Cleanup
    from featurestore.store.upkeep.verify import Verification

_SHOWN_LINES = 40

yes_option = click.option("--yes", "-y", is_flag=True, help="Don't ask before deleting.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Only show what would be freed.")


@fstore.command()
@click.argument("name", required=False)
@dataset_option
@store_option
@json_option
def tag(name: str | None, dataset: str | None, store: str, as_json: bool) -> None:
    """Pin the dataset and its current features, so that FEATURE@NAME reads them for ever.

    With no NAME, list the tags. `fstore rm @NAME` deletes one.
    """
    opened = featurestore.open(store)
    if name is None:
        tags = opened.tags(dataset)
        rows = [(f"@{t.name}", f"{t.dataset} v{t.dataset_version}", len(t.versions), moment(t.created)) for t in tags]
        listing = partial(table, ["tag", "dataset", "versions", "time (UTC)"], rows)
        return emit(as_json, tags, lambda: listing() if tags else "No tags yet. Make one with `fstore tag NAME`.")
    made = opened.tag(name, dataset)
    pinned = f"{made.dataset} v{made.dataset_version} and {len(made.versions)} versions of its features"
    return emit(as_json, made, lambda: f"@{made.name} pins {pinned}.")


@fstore.command()
@click.argument("features", nargs=-1, metavar="[FEATURE]...")
@dataset_option
@store_option
@json_option
def verify(features: tuple[str, ...], dataset: str | None, store: str, as_json: bool) -> None:
    """Check every digest and name what is damaged. The next `materialize` recomputes just that.

    The exit status is 1 if something that is still in use is damaged.
    """
    result = featurestore.open(store).verify(*features, dataset=dataset)
    emit(as_json, result, lambda: _findings(result))
    click.get_current_context().exit(0 if result.ok else 1)


@fstore.command()
@click.argument("targets", nargs=-1, required=True, metavar="TARGET...")
@click.option("--runs", is_flag=True, help="Also delete the runs that read the targets.")
@split_option
@dry_run_option
@yes_option
@dataset_option
@store_option
@json_option
def rm(targets: tuple[str, ...], store: str, **options: Any) -> None:
    """Delete from the store. What a tag or a run needs is refused.

    TARGET is a feature (MODEL:INPUT), one of its versions (MODEL:INPUT@v2), a model, a dataset, a @TAG or a run's id.
    """
    _clean(partial(featurestore.open(store).rm, *targets), **options)


@fstore.command()
@click.option(
    "--keep-last", type=click.IntRange(min=1), metavar="N", help="Free older versions even if runs read them."
)
@click.option("--parts", is_flag=True, help="Also free the unpublished work that stopped runs would resume from.")
@dry_run_option
@yes_option
@dataset_option
@store_option
@json_option
def gc(store: str, **options: Any) -> None:
    """Free old versions that no tag or run names, and what stopped writers left behind."""
    _clean(featurestore.open(store).gc, **options)


def _clean(action: "Callable[..., Cleanup]", yes: bool, as_json: bool, **options: Any) -> None:
    asked = []

    def confirm(plan: "Cleanup") -> bool:
        asked.append(plan)
        click.echo(_items(plan), err=True)
        try:
            return click.confirm(f"Delete these, freeing {size(plan.bytes)}?", err=True)
        except click.Abort:
            return False

    result = action(confirm=None if yes else confirm, **options)
    if asked and not result.done:
        raise click.ClickException("Nothing was deleted. Answer y, or add --yes.")
    total = f"{'Freed' if result.done else 'Would free'} {size(result.bytes)}." if result.items else "Nothing to free."
    emit(as_json, result, lambda: total if asked else f"{_items(result)}\n{total}".lstrip())


def _items(cleanup: "Cleanup") -> str:
    rows = [(item.path, item.kind, size(item.bytes)) for item in cleanup.items]
    kept = _first([printable(f"Keeping {note}") for note in cleanup.kept])
    if not rows:
        return "\n".join(kept)
    return "\n".join([*kept, table(["path", "kind", "size"], rows)])


def _findings(result: "Verification") -> str:
    lines = []
    for damage in result.damaged:
        paths = [f"{damage.path}/{name}" for name in damage.files] or [damage.path]
        lines += [*_first([f"Damaged: {path}" for path in paths]), f"  {damage.advice}"]
    counts = ", ".join(f"{count:,} {kind if count != 1 else kind[:-1]}" for kind, count in result.checked.items())
    if not result.damaged:
        verdict = "all intact"
    elif result.ok:
        verdict = "all that is in use is intact"
    else:
        verdict = "damage found"
    return "\n".join([*map(printable, lines), f"Checked {counts}: {verdict}."])


def _first(lines: list[str]) -> list[str]:
    rest = len(lines) - _SHOWN_LINES
    return lines if rest <= 0 else [*lines[:_SHOWN_LINES], f"... and {rest:,} more, which --json lists."]
