"""Time and peak memory of each command as a table grows tenfold, with vectors of 1,024 floats."""

import argparse
import multiprocessing
import random
import resource
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.tables import measure

WIDTH = 1024
WORDS = [f"word{number}" for number in range(2000)]
MOST_GB, MOST_RERUN_SECONDS = 2, 10
UNCHANGED = "materialize, unchanged"


def write_model(folder: Path) -> None:
    """A Llama with no layers, so that all but the network's own arithmetic is measured."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    transformers.logging.disable_progress_bar()
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["<unk>", *WORDS])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    config = transformers.LlamaConfig(vocab_size=len(WORDS) + 1, hidden_size=WIDTH, num_hidden_layers=0)
    transformers.LlamaModel(config).save_pretrained(folder)


def write_table(path: Path, rows: int, edit_every: int = 0) -> None:
    """Distinct claims of eight words, with no split column. Edits are spread over the whole table."""
    rng = random.Random(0)
    with path.open("w") as file:
        file.write("id,label,claim\n")
        for row in range(rows):
            edit = f" {WORDS[0]}" if edit_every and row % edit_every == 0 else ""
            file.write(f"{row},class{row % 3},{' '.join(rng.choices(WORDS, k=8))}{edit}\n")


def steps(model: Path, suffix: str) -> dict[str, list[str]]:
    materialize = ["materialize", "--model", str(model), "--precision", "fp32"]
    return {
        "dataset add": ["dataset", "add", "rows", "rows.csv"],
        "materialize": materialize,
        UNCHANGED: materialize,
        "verify": ["verify"],
        "dataset add, 1% changed": ["dataset", "add", "rows", "edited.csv"],
        "materialize, 1% changed": materialize,
        "dump": ["dump", f"{model.name}:claim", "--out", f"vectors.{suffix}"],
        "import": ["import", "theirs:claim", f"vectors.{suffix}"],
    }


def run_steps(folder: Path, rows: int, commands: dict[str, list[str]]) -> dict[str, tuple[float, float, float]]:
    """For each step: seconds, CPU seconds, and peak resident GB with mapped files."""
    write_table(folder / "rows.csv", rows)
    write_table(folder / "edited.csv", rows, edit_every=100)
    figures = {}
    for name, words in commands.items():
        before = cpu_seconds()
        seconds, peak = measure(folder, "-m", "featurestore", *words)
        figures[name] = seconds, cpu_seconds() - before, peak
    return figures


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--format", choices=["npz", "parquet"], default="npz", help="what dump writes and import reads")
    parser.add_argument("--folder", help="where to work; a million rows take about 17 GB")
    options = parser.parse_args(argv)
    sizes = (200, 2_000) if options.quick else (100_000, 1_000_000)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        model, runs = Path(name).resolve() / "flat", []
        # Not in this process: a child's peak memory starts at its parent's.
        with multiprocessing.get_context("spawn").Pool(1) as elsewhere:
            elsewhere.apply(write_model, (model,))
        for rows in sizes:
            with tempfile.TemporaryDirectory(dir=name) as folder:
                runs.append(run_steps(Path(folder).resolve(), rows, steps(model, options.format)))
    lines = []
    for step, (few_seconds, _, few_peak) in runs[0].items():
        seconds, cpu, peak = runs[1][step]
        met = seconds <= 10 * few_seconds and peak < MOST_GB and (step != UNCHANGED or seconds < MOST_RERUN_SECONDS)
        lines.append(
            (step, few_seconds, few_peak, seconds, peak, cpu, seconds / few_seconds, "met" if met else "missed")
        )
    headers = [f"{rows:,} rows, {unit}" for rows in sizes for unit in ("s", "GB")]
    print(tabulate(lines, ["command", *headers, "its CPU s", "growth", "targets"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
