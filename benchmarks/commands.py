"""Time and peak memory of every other command, on a small table and a large one."""

import argparse
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.generated import photo_path, write_flat_model, write_photos, write_table
from benchmarks.processes import Cost, elsewhere, in_turn

ROWS_PER_PHOTO = 5
EXPERIMENT = 'setups = ["flat:claim+dual:claim_image"]\n[[evaluate]]\nkind = "logistic"\n'
# In order, since some need what an earlier one made. RUN is the run of `logistic`.
STEPS = {
    "dataset add": "dataset add rows rows.csv",
    "dataset add --append, 100 rows": "dataset add rows more.csv --append",
    "dataset list": "dataset list",
    "dataset show": "dataset show",
    "materialize --dry-run": "materialize --model ../flat --precision fp32 --dry-run",
    "materialize, texts": "materialize --model ../flat --precision fp32",
    "materialize, photos": "materialize --model ../dual --precision fp32 --input claim_image",
    "materialize, photos unchanged": "materialize --model dual --input claim_image",
    "ls": "ls",
    "show": "show flat:claim",
    "log": "log",
    "tag": "tag first",
    "knn": "knn flat:claim",
    "svm": "svm flat:claim",
    "logistic": "logistic flat:claim --json",
    "probe": "probe flat:claim",
    "audit": "audit",
    "search --id": "search flat:claim --id 7",
    "search --text": "search flat:claim --text word7",
    "search --image": f"search dual:claim_image --image {photo_path(0)}",
    "predict, the test split": "predict RUN --out labels.csv",
    "predict, a new table as long": "predict RUN new.csv --out labels.csv",
    "compare": "compare flat dual",
    "compare, again": "compare flat dual",
    "run": "run experiment.toml",
    "run, again": "run experiment.toml",
    "zero-shot": "zero-shot --model ../chat",
    "finetune, 20 steps": "finetune --model ../chat --precision fp32 --max-steps 20 --validations 1",
    "report": "report",
    "report, LaTeX": "report --out tables.tex",
    "export": "export --model ../dual --tower image --precision fp32",
    "rm": "rm @first --yes",
    "gc": "gc --parts --yes",
    "models": "models",
    "doctor": "doctor",
}


def write_models(home: Path) -> None:
    from tests.checkpoints.true_shapes import write_checkpoint

    write_flat_model(home / "flat")
    write_checkpoint("siglip-base", home / "dual", tiny=True)
    write_checkpoint("smollm2", home / "chat", tiny=True)


def write_inputs(folder: Path, rows: int) -> None:
    photos = rows // ROWS_PER_PHOTO
    write_photos(folder, photos)
    write_table(folder / "rows.csv", rows + 100, photos=photos)
    header, *lines = (folder / "rows.csv").read_text().splitlines(keepends=True)
    (folder / "rows.csv").write_text("".join([header, *lines[:rows]]))
    (folder / "more.csv").write_text("".join([header, *lines[rows:]]))
    write_table(folder / "new.csv", rows, seed=1)
    (folder / "experiment.toml").write_text(EXPERIMENT)


def run_steps(folder: Path, rows: int) -> dict[str, Cost]:
    elsewhere(write_inputs, folder, rows)
    return dict(zip(STEPS, in_turn(folder, STEPS.values()), strict=True))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 100_000])
    options = parser.parse_args(argv)
    sizes = [200] if options.quick else options.rows
    runs = []
    with tempfile.TemporaryDirectory() as home:
        elsewhere(write_models, Path(home))
        for rows in sizes:
            with tempfile.TemporaryDirectory(dir=home) as folder:
                runs.append(run_steps(Path(folder), rows))
    lines = [(name, *(run[name].seconds for run in runs), runs[-1][name].gigabytes) for name in STEPS]
    print(tabulate(lines, ["Command", *(f"{rows:,} rows, s" for rows in sizes), "Peak, GB"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
