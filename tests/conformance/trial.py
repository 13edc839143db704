"""One architecture through `materialize`, against plain transformers."""

import re
import shutil
import traceback
import warnings
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

import featurestore
from featurestore.errors import reason_of
from tests.conformance.architectures import kind_of
from tests.conformance.building import adjustments_for, sizes_for, write_checkpoint
from tests.conformance.reference import ImageEncoder, Joint, opened, ways_to_run
from tests.conformance.shrinking import POSITIONS

TOLERANCE = 1e-4
ORDINARY = "the photo shows a red bridge near the old city"
LONG = " ".join(["the storm", *["was taken near a blue river"] * 40])
TEXTS = ["a", ORDINARY, "the crowd was in the old city near a storm", LONG, "Naïve 😀 {x}\t%s \\n <b>"]
IMAGE_SIZES = [(72, 56), (72, 56), (40, 90), (3, 3)]
# Each row is the number of its image and its text.
JOINT_ROWS = [(0, ORDINARY), (1, "a"), (2, LONG), (3, TEXTS[-1])]
LACKS = {"patches": "patch", "mean-l1": "numbered|no layer"}  # how fstore says that a model has no such view


class Outcome(NamedTuple):
    status: str  # match, refused, not buildable, crashed or differs; or other, for speech, video and the like
    takes: str = ""
    note: str = ""
    trace: str = ""


class Differs(Exception):
    """fstore's result is not the reference's."""


def try_architecture(model_type, folder, preset=None):
    """Build an architecture in `folder`, embed rows with it, and say how that went."""
    with warnings.catch_warnings(action="ignore"):  # those of the architectures' own code
        kind = adjustments_for(model_type).get("kind") or kind_of(model_type)
        if kind in (None, "other"):
            return Outcome("other")
        images = _write_images(folder)
        if "needs" in adjustments_for(model_type):
            return _try_refusal(model_type, kind, folder, images)
        reference = _build(model_type, kind, folder / "model", images)
        if isinstance(reference, Outcome):
            return reference
        try:
            return Outcome("match", reference.takes, _compare(reference, folder, images))
        except Differs as difference:
            return Outcome("differs", reference.takes, str(difference))
        except Exception as error:
            status = "refused" if _is_true_refusal(error, reference, images) else "crashed"
            note = reason_of(error).replace(str(reference.folder), "MODEL")
            return Outcome(status, reference.takes, note, traceback.format_exc())


def _build(model_type, kind, folder, images):
    """The reference for the smallest checkpoint that plain transformers runs."""
    failures = []
    ways = [ImageEncoder] if adjustments_for(model_type).get("encoder_only") else ways_to_run(kind)
    for size in sizes_for(model_type, kind):
        shutil.rmtree(folder, ignore_errors=True)
        with _noting(failures, folder):
            network_class = write_checkpoint(model_type, kind, size, folder)
            for way in ways:
                with _noting(failures, folder):
                    reference = way(network_class, folder)
                    if not np.isfinite(reference(*_plain_row(reference, images))["mean"]).all():
                        raise FloatingPointError("its states are not finite")
                    return reference
                if failures[-1][0].startswith(("RuntimeError", "IndexError")):  # the sizes don't fit, so no part counts
                    break
    return Outcome("not buildable", "", failures[0][0], "\n".join(trace for _, trace in failures))


@contextmanager
def _noting(failures, folder):
    try:
        yield
    except Exception as error:
        note = f"{type(error).__name__}: {reason_of(error)}".replace(str(folder), "MODEL")
        failures.append((note, traceback.format_exc()))


def _try_refusal(model_type, kind, folder, images):
    """An architecture that builds, but that a row of ours can't feed or that has no states, must be refused."""
    takes = {"joint": "text and images"}.get(kind, kind)
    plain = _build(model_type, kind, folder / "model", images)
    if not isinstance(plain, Outcome):
        return Outcome("crashed", takes, "The tool expects plain transformers to reject a row, and it doesn't")
    if not (folder / "model" / "config.json").exists():
        return plain
    rows = {"text": [(None, ORDINARY)], "image": [(images[0], "")], "both": [(images[0], ORDINARY)]}
    try:
        featurestore.materialize(_store(folder / "store", rows), folder / "model", precision="fp32", backend="torch")
    except featurestore.FstoreError as error:
        note = str(error).replace(str(folder / "model"), "MODEL").rstrip(".")
        is_chosen = note.startswith(("MODEL doesn't run on", "MODEL gives no last")) and "\n" not in note
        return Outcome("refused" if is_chosen else "crashed", takes, note, traceback.format_exc())
    return Outcome("differs", takes, "it has vectors, and none in plain transformers")


def _plain_row(reference, images):
    image = None if reference.takes == "text" else opened(images[0])
    return image, ORDINARY


def _write_images(folder):
    random = np.random.default_rng(0)
    paths = [folder / f"{number}.png" for number in range(len(IMAGE_SIZES))]
    for path, size in zip(paths, IMAGE_SIZES, strict=True):
        coarse = Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8))
        coarse.resize(size).save(path)
    return paths


def _rows(reference, images):
    """By input, each row's image and text."""
    texts = {"text": [(None, text) for text in TEXTS]}
    pictures = {"image": [(path, "") for path in images]}
    if not isinstance(reference, Joint):
        return {"text": texts, "image": pictures, "text or image": texts | pictures}[reference.takes]
    rows = {"both": [(images[number], text) for number, text in JOINT_ROWS]}
    return rows | texts if _expected(reference, None, ORDINARY) else rows


def _expected(reference, image, text):
    """A row's views, or None if plain transformers rejects the row."""
    with suppress(Exception):
        return reference(opened(image), text)
    return None


def _compare(reference, folder, images):
    """Raise `Differs` unless every view of every row agrees. Gives a remark, if there is one."""
    rows = _rows(reference, images)
    views = set(reference(*_plain_row(reference, images)))
    options = dict(name="m", precision="fp32", backend="torch", device="cpu", max_tokens=_joint_limit(reference, rows))
    remarks = []
    while True:
        store = _store(folder / f"store{len(remarks)}", rows)
        try:
            done = _materialize(store, reference.folder, rows, views, options)
            break
        except featurestore.InputError as error:
            lacking = {view for view in views if view in LACKS and re.search(LACKS[view], str(error))}
            if not lacking:
                raise
            views -= lacking
            remarks += [f"no `{view}` view" for view in lacking]
        except featurestore.ModelError:
            runnable = {name: [row for row in own if _expected(reference, *row)] for name, own in rows.items()}
            if runnable == rows:
                raise
            rows = runnable
            remarks.append("a row that the network fails on in plain transformers stops the job")
    reference.limit = store.model_settings("rows", "m")["recipe"]["max_tokens"]
    positions = getattr(reference.config, "max_position_embeddings", 0)
    if reference.takes == "text" and reference.limit < min(positions, POSITIONS) - 4:
        raise Differs(f"its limit is {reference.limit} tokens, of {positions} positions")
    for name in rows:
        _compare_input(store, name, rows[name], reference)
    if done.provenance["check"]["failed"]:
        remarks.append("one row at a time")
    return ", ".join(remarks)


def _joint_limit(reference, rows):
    """A limit that leaves room for every image, and not for the long text. Other models keep their own."""
    if not isinstance(reference, Joint):
        return None
    lengths = []
    for image, _ in rows["both"]:
        with suppress(Exception):
            lengths.append(reference.inputs(opened(image), ORDINARY)["input_ids"].shape[1])
    positions = getattr(reference.config.get_text_config(), "max_position_embeddings", None)
    reference.limit = min(max(lengths) + 40, positions or 8192)
    return reference.limit


def _store(folder, rows):
    """A store whose table has a split for each input."""
    store = featurestore.open(folder)
    cells = [(name, number, *row) for name, own in rows.items() for number, row in enumerate(own)]
    table = {
        "id": [f"{name}{number}" for name, number, _, _ in cells],
        "split": ["train"] * len(cells),
        "text": [text if name == "text" else "" for name, _, _, text in cells],
        "image": [str(image) if name == "image" else "" for name, _, image, _ in cells],
        "caption": [text if name == "both" else "" for name, _, _, text in cells],
        "photo": [str(image) if name == "both" else "" for name, _, image, _ in cells],
    }
    store.add_dataset("rows", {column: values for column, values in table.items() if any(values)})
    return store


def _materialize(store, model, rows, views, options):
    inputs = {name: ["photo", "caption"] if name == "both" else [name] for name in rows}
    pooling = sorted(views - {"mean-l1"})
    layers = [1] if "mean-l1" in views else []
    return featurestore.materialize(store, model, inputs=inputs, pooling=pooling, layers=layers, **options)


def _compare_input(store, name, rows, reference):
    [feature] = [feature for feature in store.features() if feature.input == name]
    stored = {view: store.read(f"m:{name}:{view}", "train") for view in feature.views}
    means = []
    for number, (image, text) in enumerate(rows):
        expected = _expected(reference, image, text)
        places = np.flatnonzero(stored["mean"].ids == f"{name}{number}")
        if expected is None or not len(places):
            if expected is not None:
                raise Differs(f"row {number} of {name} is skipped: {feature.newest.skipped()[f'{name}{number}']}")
            if len(places):
                raise Differs(f"row {number} of {name} has a vector, and none in plain transformers")
            continue
        means.append(expected["mean"])
        for view in sorted(stored.keys() & expected.keys()):
            got = stored[view].vectors[places[0]]
            want = expected[view]
            error = np.linalg.norm(got - want) / np.linalg.norm(want) if got.shape == want.shape else np.inf
            if not error <= TOLERANCE:
                raise Differs(f"the {view} view of row {number} of {name} is off by {error:.2g}")
    if np.linalg.norm(means[0] - means[1]) < 10 * TOLERANCE * np.linalg.norm(means[0]):
        raise Differs(f"the rows of {name} are too alike to tell")


def _is_true_refusal(error, reference, images):
    """Whether fstore refused by choice, for a reason that holds. A library's error in fstore's words is a crash."""
    if not isinstance(error, featurestore.FstoreError) or error.__cause__:
        return False
    if "different vectors for the same input" in str(error):
        first, second = (reference(*_plain_row(reference, images))["mean"] for _ in range(2))
        return not np.array_equal(first, second)
    return False
