"""fstore ls | show | log"""

import json
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

import featurestore
from featurestore.cli.common import dataset_option, emit, first_few, json_option, store_option, table
from featurestore.cli.root import fstore
from featurestore.util.plain_text import printable

if TYPE_CHECKING:
    from featurestore.store import FeatureInfo, Store, Version

_SHOWN_IDS = 10

split_option = click.option("--split", metavar="NAME", help="[default: all]")


@fstore.command()
@click.option("--runs", is_flag=True, help="List the saved runs instead, with their scores.")
@dataset_option
@store_option
@json_option
def ls(runs: bool, dataset: str | None, store: str, as_json: bool) -> None:
    """List the stored features, with each split's version and row count."""
    opened = featurestore.open(store)
    if runs:
        return _list_runs(opened, dataset and opened.dataset(dataset).name, as_json)
    names = [dataset] if dataset else opened.datasets()
    features = {name: opened.features(name) for name in names}
    empty = f"{store} holds no dataset. Add one with `fstore dataset add NAME FILE`."
    result = [feature for found in features.values() for feature in found]
    return emit(as_json, result, lambda: "\n\n".join(_listing(opened, *each) for each in features.items()) or empty)


@fstore.command()
@click.argument("name", metavar="FEATURE|RUN")
@split_option
@dataset_option
@store_option
@json_option
def show(name: str, split: str | None, dataset: str | None, store: str, as_json: bool) -> None:
    """Show how a feature was made and which rows it skipped or truncated, or a saved run's record."""
    opened = featurestore.open(store)
    if name in opened.runs.ids():
        record = opened.runs.load(name)
        return emit(as_json, record, lambda: "\n".join(_fields(record)))
    versions = opened.show(name, split, dataset)
    result = [{**version.to_json(), "skipped": version.skipped(), "cut": version.cut()} for version in versions]
    return emit(as_json, result, lambda: _details(versions))


@fstore.command()
@click.argument("feature", required=False)
@split_option
@dataset_option
@store_option
@json_option
def log(feature: str | None, split: str | None, dataset: str | None, store: str, as_json: bool) -> None:
    """Show each version of a dataset and its features, oldest first, with what changed and why."""
    events = featurestore.open(store).log(feature, split, dataset)
    rows = [
        (moment(e.created), e.name, e.split, " @".join([f"v{e.version}", *e.tags]), f"{e.rows:,}", e.why)
        for e in events
    ]
    emit(as_json, events, lambda: table(["time (UTC)", "name", "split", "version", "rows", "change"], rows))


def moment(created: str) -> str:
    return created[:16].replace("T", " ")


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def retained_notes(retained: "dict[Version, int]") -> list[str]:
    """A line for each imported version that holds more vectors than its split has rows for."""
    return [
        f"{version.key.feature} also keeps the vectors of {count:,} row{'s' if count > 1 else ''} that left "
        f"{version.key.split}, in case of a return."
        for version, count in retained.items()
        if count
    ]


def _list_runs(store: "Store", dataset: str | None, as_json: bool) -> None:
    records = store.runs.list(dataset)
    headers = ["run", "dataset", "classifier", "setup", "score", "val", "test", "95% interval"]
    empty = "No run is saved yet. Try `fstore knn`."
    emit(as_json, records, lambda: table(headers, map(_run_row, records)) if records else empty)


def _run_row(record: dict[str, Any]) -> list[Any]:
    """Read from the record alone, so that listing runs loads no classifier. Older records hold just macro-F1."""
    score = record.get("score", "macro_f1")
    val = record.get("val_scores", {}).get(score, record.get(f"val_{score}"))
    test = record.get("scores", {}).get(score, record.get(score))
    interval = " to ".join(map(_number, record.get("interval") or ()))
    dataset = f"{record['dataset']} v{record['dataset_version']}"
    return [
        record["id"],
        dataset,
        record.get("classifier"),
        _asked(record),
        score,
        _number(val),
        _number(test),
        interval,
    ]


def _asked(record: dict[str, Any]) -> str:
    """A run's setup, with the options that make its score one of another question."""
    options = record.get("options", {})
    flags = [f"--{name} {options[name]}" for name in ("target", "shots", "cv") if options.get(name)]
    flags += [f"--where {condition}" for condition in options.get("where", ())]
    return " ".join([record.get("setup", ""), *flags])


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _listing(store: "Store", name: str, features: "list[FeatureInfo]") -> str:
    from featurestore.store.features.imported import count_retained

    dataset = store.dataset(name)
    sizes = ", ".join(f"{split} {dataset.size(split):,}" for split in dataset.splits)
    title = f"{name} v{dataset.version}: {sizes}" + "".join(f"  @{tag.name}" for tag in store.tags(name))
    if not features:
        return f"{title}\nNo features yet. Make some with `fstore materialize --model NAME`, or `fstore import`."
    retained = {version: count_retained(version, dataset) for each in features for version in each.splits.values()}
    rows = [
        (
            feature.name,
            first_few([f"{view} ({width})" for view, width in feature.views.items()]),
            feature.newest.recipe.get("precision"),
            *(_cell(feature, split, retained) for split in dataset.splits),
            size(sum(version.bytes for version in feature.splits.values())),
        )
        for feature in features
    ]
    notes = [printable(feature.stale) for feature in features if feature.stale] + retained_notes(retained)
    listing = table(["feature", "views (width)", "precision", *dataset.splits, "size"], rows)
    return "\n\n".join(filter(None, [title, listing, "\n".join(notes)]))


def _cell(feature: "FeatureInfo", split: str, retained: "dict[Version, int]") -> str:
    if (version := feature.splits.get(split)) is None:
        return "-"
    cell = f"{version.rows - retained[version]:,} v{version.number}"
    if version.damaged:
        return f"{cell} damaged"
    return f"{cell} stale" if split in feature.problems else cell


def _details(versions: "list[Version]") -> str:
    rows = [
        (
            f"{v.path} (damaged)" if v.damaged else v.path,
            f"{v.rows:,}",
            v.n_skipped,
            v.n_cut,
            size(v.bytes),
            moment(v.created),
        )
        for v in versions
    ]
    blocks = [table(["version", "rows", "skipped", "truncated", "size", "time (UTC)"], rows)]
    shown = ("views", "default_view", "fingerprint", "recipe", "provenance")
    facts: dict[str, list[str]] = {}  # splits that were made alike are described once
    for version in versions:
        text = "\n".join(_fields({name: getattr(version, name) for name in shown}))
        facts.setdefault(text, []).append(version.key.split)
    blocks += [f"{', '.join(splits)}\n{text}" if len(facts) > 1 else text for text, splits in facts.items()]
    return "\n\n".join([*blocks, *filter(None, map(_skipped_and_truncated, versions))])


def _skipped_and_truncated(version: "Version") -> str:
    skipped = version.skipped()
    split = version.key.split
    lines = [
        f"Skipped in {split} ({count:,}), {reason}: {_some([name for name, why in skipped.items() if why == reason])}"
        for reason, count in Counter(skipped.values()).most_common(_SHOWN_IDS)
    ]
    if len(set(skipped.values())) > _SHOWN_IDS:
        lines.append(f"--json lists all {len(skipped):,} skipped rows.")
    if version.n_cut:
        lines.append(f"Truncated in {split} ({version.n_cut:,}): {_some(version.cut().tolist())}")
    return "\n".join(map(printable, lines))


def _some(ids: list[str]) -> str:
    shown = ", ".join(ids[:_SHOWN_IDS])
    return f"{shown}, ..." if len(ids) > _SHOWN_IDS else shown


def _fields(document: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for name, value in document.items():
        if isinstance(value, dict) and value and not indent:
            lines += [printable(f"{name}:"), *_fields(value, "  ")]
        elif value is not None:
            plain = isinstance(value, str) and value.isprintable()
            lines.append(printable(f"{indent}{name}: {value if plain else json.dumps(value)}"))
    return lines
