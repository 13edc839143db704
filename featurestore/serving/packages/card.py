"""A package's model card: what it predicts, how well, from which recipes, and how to run it."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from featurestore.engine.onnx.runtime.options import GRAPH, open_session
from featurestore.engine.onnx.standalone.texts import TOKENIZER, TextSteps
from featurestore.models.prompts.template import columns_of
from featurestore.probes.inputs.texts import Words
from featurestore.probes.saved import Restored
from featurestore.serving.models.model import ResidentModel
from featurestore.serving.models.vectors import VectorModel
from featurestore.serving.packages.manifest import CLASSIFIER, ENCODERS, Manifest

EXAMPLES = {"text": "some text", "image": "photo.jpg", "value": "1", "vector": [0.0]}
ANSWERS = {"classes": "one label", "multilabel": "any number of labels", "regression": "a number"}
MOST_CLASSES = 100
FEEDS = {"input_ids": "ids", "attention_mask": "np.ones_like(ids)", "lengths": "np.array([length])"}


def model_card(name: str, manifest: Manifest, folder: Path, model: ResidentModel) -> str:
    sections = [_summary(name, manifest), _scores(manifest), _recipes(manifest), _usage(name, manifest)]
    if traces := traces_of_train(model):
        sections.insert(1, "\n\n".join(["## Before you share it", *traces]))
    if isinstance(model, VectorModel) and (bare := _bare_usage(manifest, folder, model.classifier)):
        sections.append(bare)
    return "\n\n".join(sections) + "\n"


def traces_of_train(model: ResidentModel) -> list[str]:
    """What a package's holder could learn of the train rows, in sentences."""
    if not isinstance(model, VectorModel):
        return []
    traces = []
    if count := model.classifier.kept_rows:
        traces.append(f"It holds the vectors of {count:,} train rows, from which their content can be partly rebuilt.")
    if any(isinstance(block, Words) for block in model.classifier.transform.layout.blocks):
        traces.append(
            "It holds hashes of words and word pairs that recur in train, against which a guess can be checked."
        )
    return traces


def agreement(task: str, same_answers: float, gap: float) -> tuple[str, str]:
    """A heading and a cell for how near a replay came. Numbers are seldom the very same, so they aren't counted."""
    if task == "regression":
        return "mean change", f"{gap:.2g} SD"
    return "same answers", f"{same_answers:,}"


def _summary(name: str, manifest: Manifest) -> str:
    run = manifest.run
    columns = ", ".join(f"{_code(column)} ({kind})" for column, kind in manifest.columns.items())
    lines = [
        f"# {_code(name)}",
        "",
        f"It gives {ANSWERS[run['task']]} for a row with {columns}.",
        f"It is the run {run['id']}: {run['classifier']} on {_code(run['setup'])}, "
        f"fitted on {run['n_train'] or 0:,} rows of {_code(run['dataset'])} v{run['dataset_version']}.",
        f"fstore {manifest.fstore} packaged it, in format {manifest.format}, as version `{manifest.version}`.",
    ]
    if classes := run["classes"]:
        more = f", and {len(classes) - MOST_CLASSES:,} more" if len(classes) > MOST_CLASSES else ""
        lines += ["", f"Labels: {', '.join(map(_code, classes[:MOST_CLASSES]))}{more}."]
    return "\n".join(lines)


def _scores(manifest: Manifest) -> str:
    run = manifest.run
    low, high = run["interval"]
    lines = ["## Scores", "", f"The run's, on {run['n_test']:,} test rows. Rows unlike those may score lower.", ""]
    lines += ["| Score | Value |", "|---|---|"]
    for name, value in run["scores"].items():
        interval = f" (95% interval {low:.3f} to {high:.3f})" if name == run["score"] else ""
        lines.append(f"| {name} | {_figure(value)}{interval} |")
    lines += ["", "Packaging ran the run's rows through this folder:", ""]
    rows = []
    for split, replay in manifest.replays.items():
        heading, nearness = agreement(run["task"], replay.same_answers, replay.gap)
        scores = f"{_figure(replay.run_score)} | {_figure(replay.package_score)}"
        name = f"{split}, learnt too" if replay.learnt else split
        rows.append(f"| {name} | {replay.rows:,} | {nearness} | {scores} |")
    lines += [f"| Split | Rows | {heading.capitalize()} | {run['score']} before | After |", "|---|---|---|---|---|"]
    return "\n".join([*lines, *rows])


def _recipes(manifest: Manifest) -> str:
    lines = ["## Recipes"]
    for feature in manifest.features:
        if feature.encoder is None:
            lines += ["", f"{_code(feature.name)} was imported, so a row must bring its {feature.width} numbers."]
    for name, encoder in manifest.encoders.items():
        views = [f"{feature.name}:{feature.view}" for feature in manifest.features if feature.encoder == name]
        gives = ", ".join(map(_code, views)) or "the answers"
        gates = "".join(f" Its {tower} graph passed the gate: {graph.gate}." for tower, graph in encoder.graphs.items())
        lines += [
            "",
            f"{_code(name)} gives {gives}. It runs as {encoder.description}.{gates}",
        ]
        lines += ["", _block("json", json.dumps(encoder.recipe, indent=2, ensure_ascii=False))]
    if manifest.encoders:
        lines += ["", "The encoders' weights stay under their own licences."]
    return "\n".join(lines)


def _usage(name: str, manifest: Manifest) -> str:
    row = {column: EXAMPLES[kind] for column, kind in manifest.columns.items()}
    python = f"import featurestore\n\nmodel = featurestore.load({name!r})\nprint(model.predict([{row!r}]).predicted)"
    sent = row | {column: "BASE64" for column, kind in manifest.columns.items() if kind == "image"}
    body = shlex.quote(json.dumps({"rows": [sent]}))
    shell = f"fstore serve {shlex.quote(name)} &\ncurl localhost:8000/predict -d {body}"
    return "\n\n".join(["## Use", _block("python", python), _block("sh", shell)])


def _bare_usage(manifest: Manifest, folder: Path, classifier: Restored) -> str | None:
    """For a single text feature, a program that needs no fstore."""
    if len(manifest.features) != 1 or list(manifest.columns.values()) != ["text"]:
        return None
    [feature] = manifest.features
    graph = manifest.encoders[str(feature.encoder)].graphs.get("text")
    if not graph or not graph.text or graph.text.tokenizer != TOKENIZER or columns_of(graph.text.template):
        return None
    place = f"{ENCODERS}/{feature.encoder}/text"
    inputs = [each.name for each in open_session(folder / place / GRAPH).get_inputs()]
    feed = ", ".join(f'"{name}": {FEEDS[name]}' for name in inputs)
    lines = [
        "import numpy as np",
        "import onnxruntime",
        "from tokenizers import Tokenizer",
        "",
        f'tokenizer = Tokenizer.from_file("{place}/{TOKENIZER}")',
        "tokenizer.encode_special_tokens = True  # a text that spells one stays text",
        f"tokenizer.enable_truncation({graph.text.max_tokens})",
        f'session = onnxruntime.InferenceSession("{place}/{GRAPH}", providers=["CPUExecutionProvider"])',
        "",
        'text = "some text"',
        *_tokenizing(graph.text),
        f"feed = {{{feed}}}",
        f'vector = session.run(["{feature.view}"], feed)[0][0]',
        *_classifying(manifest.run, classifier),
    ]
    program = _block("python", "\n".join(lines))
    return f"## Without fstore\n\nIn this folder, with ONNX Runtime and `tokenizers` alone:\n\n{program}"


def _tokenizing(steps: TextSteps) -> list[str]:
    before, _, after = steps.template.partition("{text}")
    parts = [before and repr(before), "text.lower()" if steps.lowercase else "text", after and repr(after)]
    lines = [f"ids = np.array([tokenizer.encode({' + '.join(filter(None, parts))}).ids])", "length = ids.shape[1]"]
    if steps.fixed_length:
        padding = f"[(0, 0), (0, {steps.fixed_length} - length)]"
        lines.append(f"ids = np.pad(ids, {padding}, constant_values={steps.pad_id})")
    return lines


def _classifying(run: dict[str, Any], classifier: Restored) -> list[str]:
    """The lines of a linear classifier. Any other is more than a card should hold."""
    is_linear = run["kind"] in ("logistic", "ridge", "svm") and classifier.transform.layout.plain
    if classifier.columns:
        return [f"print(vector)  # the classifier in {CLASSIFIER} takes this and the text itself, and needs fstore"]
    if not is_linear or (run["task"] == "classes" and run["thresholds"]):
        return [f"print(vector)  # what the classifier in {CLASSIFIER} takes"]
    lines = ["", f'arrays = np.load("{CLASSIFIER}")']
    if classifier.transform.scaler:
        lines.append('vector = (vector - arrays["scaler.mean"]) / arrays["scaler.scale"]')
    lines.append('logits = arrays["model.weight"] @ vector + arrays["model.bias"]')
    if run["task"] == "regression":
        return [*lines, "print(logits[0])"]
    if run["task"] == "classes":
        return [*lines, f"classes = {run['classes']!r}", "print(classes[logits.argmax()])"]
    thresholds = {label: (run["thresholds"] or {}).get(label, 0.5) for label in run["classes"]}
    lines += [f"thresholds = {thresholds!r}", "shares = dict(zip(thresholds, 1 / (1 + np.exp(-logits))))"]
    return [*lines, "print([label for label in thresholds if shares[label] > thresholds[label]])"]


def _figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3f}"


def _code(text: str) -> str:
    """Any text as a Markdown code span."""
    ticks = _ticks(text, 1)
    gap = " " if "`" in text else ""
    return f"{ticks}{gap}{' '.join(text.splitlines())}{gap}{ticks}"


def _block(language: str, code: str) -> str:
    return f"{_ticks(code, 3)}{language}\n{code}\n{_ticks(code, 3)}"


def _ticks(text: str, fewest: int) -> str:
    """More backticks than the text has in a row."""
    return "`" * max([fewest, *(len(found) + 1 for found in re.findall("`+", text))])
