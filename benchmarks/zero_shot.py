"""Zero-shot scoring and batched replies, beside transformers' `generate` on one row at a time."""

import argparse
import csv
import random
import tempfile
import time
from pathlib import Path

import torch
import transformers as tf
from tabulate import tabulate

import featurestore
from featurestore.evaluation.runs.run import Run
from featurestore.generative.question import Question
from featurestore.generative.task import NEW_TOKENS
from featurestore.models.precision import compute_dtype, native_precision
from featurestore.util.runtimes.devices import choose_device
from tests.checkpoints.processors import WORDS
from tests.checkpoints.true_shapes import write_checkpoint

COLUMNS = ("claim", "evidence", "label")


def read_rows(file: str | None, count: int) -> list[dict[str, str]]:
    """A seeded sample of a CSV file's rows, or generated rows of about HealthVer's lengths."""
    rng = random.Random(0)
    if file is None:
        texts = ([" ".join(rng.choices(WORDS, k=words)) for words in (20, 45)] for _ in range(count))
        labels = ("supported", "refuted", "NEI")
        return [dict(zip(COLUMNS, [*pair, labels[at % 3]], strict=True)) for at, pair in enumerate(texts)]
    with Path(file).open(newline="", encoding="utf-8-sig") as table:
        rows = [{name: row[name] for name in COLUMNS} for row in csv.DictReader(table)]
    return rng.sample(rows, min(count, len(rows)))


def one_at_a_time(folder: str, run: Run, rows: list[dict[str, str]], device: torch.device) -> float:
    """Seconds, loading included, to reply to the run's prompt in its precision."""
    start = time.perf_counter()
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    model = tf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=compute_dtype(run.precision), device_map=device, use_kernels=False
    )
    question = Question(**run.details["question"])
    for row in rows:
        text = question.text(0, row)
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        tokenizer.decode(model.generate(**inputs.to(device), max_new_tokens=NEW_TOKENS, do_sample=False)[0])
    return time.perf_counter() - start


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FILE.csv", help="with the columns claim, evidence and label")
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--precision", choices=["fp32", "bf16"])
    parser.add_argument("--device")
    parser.add_argument("--quick", action="store_true", help="six rows and a tiny random model, offline")
    options = parser.parse_args(argv)
    rows = read_rows(options.data, 6 if options.quick else options.rows)
    device = choose_device(options.device)
    asked = dict(precision=options.precision or native_precision(options.device), device=options.device)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = featurestore.presets()["smollm2"].source
        if options.quick:
            source = str(write_checkpoint("mistral", folder / "tiny", tiny=True))
        store = featurestore.open(folder / "store")
        for dataset, some in (("rows", rows), ("warm-up", list({row["label"]: row for row in rows}.values()))):
            with (folder / f"{dataset}.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("id", *COLUMNS), *((at, *row.values()) for at, row in enumerate(some))])
            store.add_dataset(dataset, {"test": folder / f"{dataset}.csv"})
        [run] = featurestore.zero_shot(store, source, dataset="warm-up", **asked)
        one_at_a_time(source, run, rows[:1], device)
        seconds = {"transformers, generate on one row at a time": one_at_a_time(source, run, rows, device)}
        for way, generate in (("fstore zero-shot --generate", True), ("fstore zero-shot", False)):
            start = time.perf_counter()
            featurestore.zero_shot(store, source, dataset="rows", generate=generate, **asked)
            seconds[way] = time.perf_counter() - start
    peer = next(iter(seconds.values()))
    lines = [(way, taken, len(rows) / taken, peer / taken) for way, taken in seconds.items()]
    title = f"{len(rows)} rows, {asked['precision']}, {device.type}, loading included"
    print(tabulate(lines, (title, "Seconds", "Rows/s", "Ratio"), tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
