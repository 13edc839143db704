"""Try every architecture, each in a forked process, and write docs/conformance.md."""

import argparse
import gc
import json
import os
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import psutil
import transformers

from featurestore.errors import reason_of
from tests.conformance.architectures import model_types
from tests.conformance.page import page
from tests.conformance.trial import Outcome, try_architecture

RESULTS = Path("build/conformance") / transformers.__version__
PAGE = Path("docs/conformance.md")
FAILURES = ("crashed", "differs")
CPU_SECONDS = 40
MEMORY = 4 << 30
WARM_UP = ("bert", "vit")


def run_here(model_type):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FSTORE_CACHE"] = f"{folder}/cache"
        try:
            return try_architecture(model_type, Path(folder))
        except ImportError as error:
            return Outcome("not buildable", note=reason_of(error))


def run_forked(model_type):
    """Start a child that saves its outcome. One that dies leaves that of a crash. Gives its process id."""
    save(model_type, Outcome("crashed", note="It ran out of time or memory"))
    sys.stdout.flush()
    if child := os.fork():
        return child
    try:
        data = psutil.Process().memory_info().data + MEMORY
        resource.setrlimit(resource.RLIMIT_DATA, (data, data))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        save(model_type, run_here(model_type))
    except Exception as error:
        save(model_type, Outcome("crashed", note=f"The tool failed: {error!r}"))
    finally:
        os._exit(0)


def save(model_type, outcome):
    (RESULTS / f"{model_type}.json").write_text(json.dumps(outcome._asdict()))


def saved(model_type):
    file = RESULTS / f"{model_type}.json"
    return Outcome(**json.loads(file.read_text())) if file.exists() else None


def run_all(wanted, jobs):
    for model_type in WARM_UP if len(wanted) > len(WARM_UP) else ():
        run_here(model_type)  # so that the children find the libraries imported
    gc.freeze()
    waiting = list(wanted)
    running = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            model_type = waiting.pop(0)
            running[run_forked(model_type)] = model_type
        child, _, usage = os.wait3(0)
        model_type = running.pop(child)
        outcome = saved(model_type)
        print(f"{model_type}: {outcome.status} ({usage.ru_utime + usage.ru_stime:.1f} s) {outcome.note[:200]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types to try again; by default, the new and the failed")
    parser.add_argument("--all", action="store_true", help="try every type again")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(model_types()):
        parser.error(f"no auto class maps {', '.join(sorted(unknown))}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    due = [name for name in model_types() if arguments.all or not saved(name) or saved(name).status in FAILURES]
    run_all(arguments.types or due, arguments.jobs)
    outcomes = {name: saved(name) for name in model_types()}
    counts = Counter(outcome.status if outcome else "not tried" for outcome in outcomes.values())
    print(", ".join(f"{status}: {count}" for status, count in counts.most_common()))
    if not counts["not tried"]:
        PAGE.write_text(page(outcomes))
    return any(counts[status] for status in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
