"""From a table to an application, step by step: as commands, and as calls in one Python process that is warm."""

import argparse
import os
import random
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.generated import LABELS, WORDS, write_flat_model
from benchmarks.processes import elsewhere, in_turn

STORE = "store"
CLAIM = "flat:claim"
# In order, since some need what an earlier one made. RUN is the run of `auto`.
STEPS: dict[str, Callable[[Any, str], Any]] = {
    "dataset add rows rows.csv --text claim --text reply": lambda api, run: api.open(STORE).add_dataset(
        "rows", "rows.csv", text=["claim", "reply"]
    ),
    "materialize --model ../flat --precision fp32 --input claim --input reply": lambda api, run: api.materialize(
        STORE, "../flat", precision="fp32", inputs=["claim", "reply"]
    ),
    f"ridge {CLAIM}": lambda api, run: api.ridge(STORE, CLAIM),
    f"ridge {CLAIM} --target stars": lambda api, run: api.ridge(STORE, CLAIM, target="stars"),
    f"logistic {CLAIM} --target tags": lambda api, run: api.logistic(STORE, CLAIM, target="tags"),
    f"logistic {CLAIM}~flat:reply": lambda api, run: api.logistic(STORE, f"{CLAIM}~flat:reply"),
    f"logistic {CLAIM}+table:source --by source": lambda api, run: api.logistic(
        STORE, f"{CLAIM}+table:source", by=["source"]
    ),
    f"logistic {CLAIM} --shots 8": lambda api, run: api.logistic(STORE, CLAIM, shots=[8]),
    f"ridge {CLAIM} --cv 5": lambda api, run: api.ridge(STORE, CLAIM, cv=5),
    f"knn {CLAIM} --approximate": lambda api, run: api.knn(STORE, CLAIM, approximate=True),
    f"audit --labels --setup {CLAIM}": lambda api, run: api.audit(STORE, labels=True, setups=[CLAIM]),
    "materialize --model ../small --input claim --view tokens": lambda api, run: api.materialize(
        STORE, "../small", inputs=["claim"], views=["tokens"]
    ),
    "probe small:claim:tokens --classifier attention --epochs 2": lambda api, run: api.probe(
        STORE, "small:claim:tokens", classifier="attention", epochs=2
    ),
    "materialize --model ../small --as long --input reply --max-tokens 8 --long windows": lambda api, run: (
        api.materialize(STORE, "../small", name="long", inputs=["reply"], max_tokens=8, long="windows")
    ),
    "layers ../small --input claim": lambda api, run: api.layers(STORE, "../small", inputs=["claim"]),
    "auto ../small --json": lambda api, run: api.auto(STORE, ["../small"]),
    "package RUN --out packaged": lambda api, run: api.package(STORE, run, "packaged"),
    "predict packaged new.csv --out labels.csv": lambda api, run: api.predict(
        STORE, "packaged", "new.csv", out="labels.csv"
    ),
    "predict packaged one.csv": lambda api, run: api.predict(STORE, "packaged", "one.csv"),
    "search small:claim --text word7": lambda api, run: api.search(STORE, "small:claim", text="word7"),
    "export --model ../small --precision fp32": lambda api, run: api.export_model(STORE, "../small", precision="fp32"),
    "search small:claim --text word8": lambda api, run: api.search(STORE, "small:claim", text="word8"),
    "predict RUN one.csv": lambda api, run: api.predict(STORE, run, "one.csv"),
    "report": lambda api, run: api.report(STORE, out="report.html"),
}


def write_models(home: Path) -> None:
    """Beside the flat model, a BERT of two narrow layers, which can be exported and has layers to choose from."""
    import transformers

    write_flat_model(home / "flat")
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS) + 1, **sizes)).save_pretrained(home / "small")
    for file in (home / "flat").glob("tokenizer*"):
        shutil.copy(file, home / "small")


def write_table(path: Path, rows: int, seed: int) -> None:
    """Two texts, a category, and three targets that lean on the claim's words."""
    rng = random.Random(seed)
    with path.open("w") as file:
        file.write("id,label,claim,reply,source,stars,tags\n")
        for row in range(rows):
            leaning = rng.choices(range(row % 3, len(WORDS), 3), k=2)
            claim = " ".join([*rng.choices(WORDS, k=6), *(WORDS[word] for word in leaning)])
            reply = " ".join(rng.choices(WORDS, k=12))
            tags = "|".join(sorted({f"tag{word % 9}" for word in leaning}))
            stars = row % 3 + rng.gauss(0, 0.5)
            file.write(f"{row},{LABELS[row % 3]},{claim},{reply},site{rng.randrange(5)},{stars:.2f},{tags}\n")


def new_folder(home: Path, rows: int) -> Path:
    folder = Path(tempfile.mkdtemp(dir=home))
    write_table(folder / "rows.csv", rows, 0)
    write_table(folder / "new.csv", rows, 1)
    write_table(folder / "one.csv", 1, 2)
    return folder


def as_commands(folder: Path) -> list[float]:
    return [cost.seconds for cost in in_turn(folder, STEPS)]


def as_calls(folders: list[Path]) -> list[list[float]]:
    """The seconds in each folder but the first, which is there to pay for the imports."""
    import featurestore

    warnings.simplefilter("ignore")
    timings = []
    for folder in folders:
        os.chdir(folder)
        os.environ["FSTORE_CACHE"] = str(folder / "cache")
        timings.append([])
        run = ""
        for command, call in STEPS.items():
            started = time.perf_counter()
            result = call(featurestore, run)
            timings[-1].append(time.perf_counter() - started)
            if command.startswith("auto"):
                run = result[0].id
    return timings[1:]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 50_000])
    options = parser.parse_args(argv)
    sizes = [300] if options.quick else options.rows
    with tempfile.TemporaryDirectory() as name:
        home = Path(name).resolve()
        elsewhere(write_models, home)
        columns = [as_commands(new_folder(home, rows)) for rows in sizes]
        columns += elsewhere(as_calls, [new_folder(home, rows) for rows in (300, *sizes)])
    headers = [f"{way}, {rows:,} rows, s" for way in ("Command", "Call") for rows in sizes]
    print(tabulate(zip(STEPS, *columns, strict=True), ["Step", *headers], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
