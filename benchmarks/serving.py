"""A `minilm` package beside sentence-transformers with scikit-learn: one text, a cold start, and 32 HTTP clients.

With --soak it sends many requests instead, bad ones among them, and checks each reply, the memory and the store.
"""

import argparse
import base64
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from benchmarks.figures import report
from benchmarks.load_generator import Request, drive, http
from benchmarks.processes import elsewhere
from benchmarks.serving_peers import MODEL

CLIENTS = 32
ROWS = 1540
PACKAGES = ("fp32", "int8")
THINGS = "card transfer refund balance loan deposit statement password payment limit currency".split()  # noqa: SIM905
TROUBLES = ("has not arrived", "was declined", "looks wrong", "is still pending", "was charged twice", "is blocked")
TROUBLES += ("needs changing",)
OPENINGS = ("", "Hi, ", "Help! ", "Why is it that ", "I was told that ", "I am writing because ")
ENDINGS = ("", " today", " since I moved abroad", ", what can I do?", " and nobody at the branch could tell me why")
FLAT_MEGABYTES = 32  # the most that memory may grow after the first fifth of a soak


def made_up_rows() -> list[dict[str, str]]:
    """Distinct support requests of about 16 tokens, in 77 classes."""
    rng = random.Random(0)
    rows = []
    for number, (thing, trouble) in zip(range(ROWS), itertools.cycle(itertools.product(THINGS, TROUBLES))):
        text = f"{rng.choice(OPENINGS)}my {thing} {number} {trouble}{rng.choice(ENDINGS)}"
        rows.append({"id": str(number), "text": text, "label": f"{thing} {trouble}"})
    return rows


def prepare(folder: Path, precisions: tuple[str, ...]) -> None:
    """A store, a package in each precision, and scikit-learn's classifier of the same vectors."""
    import joblib
    from sklearn.linear_model import LogisticRegression

    import featurestore

    store = featurestore.open(folder / "store")
    store.add_dataset("requests", made_up_rows())
    featurestore.materialize(store, "minilm", precision="fp32", device="cpu")
    [run] = featurestore.logistic(store, "minilm:text")
    for precision in precisions:
        featurestore.package(store, run, folder / precision, precision=precision)
    train = store.read("minilm:text", "train")
    joblib.dump(LogisticRegression().fit(train.vectors, train.labels), folder / "classifier.joblib")


def environment() -> dict[str, str]:
    """This checkout, every core, no network, and no usage reports."""
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    quiet = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "ORT_DISABLE_TELEMETRY": "1"}
    own = {"HF_HUB_OFFLINE": "1", "FSTORE_TOKEN": "", "PYTHONPATH": str(Path(__file__).parents[1])}
    return inherited | quiet | own


def timed(folder: Path, texts: list[str], starts: int, *side: str) -> tuple[float, dict[str, float]]:
    """The shortest time from a process's start to its first answer, and the median times of one text after that."""
    command = [sys.executable, "-m", "benchmarks.serving_peers", *side]
    colds = []
    for given in [texts[:1]] * (starts - 1) + [texts]:
        started = time.time()
        printed = subprocess.check_output(command, input=json.dumps(given), cwd=folder, env=environment(), text=True)
        colds.append(json.loads(printed)["first"] - started)
    return min(colds), json.loads(printed)["median"]


def one_text(folder: Path, texts: list[str], starts: int) -> Iterator[tuple]:
    their_cold, medians = timed(folder, texts, starts)
    best = min(medians, key=medians.get)
    for way, median in medians.items():
        yield f"sentence-transformers, {way}", 1e3 * median, medians[best] / median, their_cold, 1.0
    for package in PACKAGES:
        cold, ours = timed(folder, texts, starts, "--package", package)
        yield f"fstore, {package}", 1e3 * ours[package], medians[best] / ours[package], cold, their_cold / cold


@contextmanager
def running(folder: Path, *command: str) -> Iterator[tuple[int, psutil.Process]]:
    """A server on a free port of 127.0.0.1, once it takes connections."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [*command, "--port", str(port)], cwd=folder, env=environment(), stdout=file, stderr=file
        )
    try:
        deadline = time.monotonic() + 300
        while not is_listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{' '.join(command)} didn't start:\n{log.read_text()[-2000:]}")
            time.sleep(0.2)
        yield port, psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def throughput(port: int, path: str, bodies: list[dict], seconds: float) -> tuple[float, float]:
    """Requests a second, and the 99th percentile in milliseconds, after a warm-up."""
    requests = itertools.cycle([Request(http(path, body), lambda status, _: status == 200) for body in bodies])
    drive(port, itertools.islice(requests, 2 * CLIENTS), CLIENTS)
    end = time.perf_counter() + seconds
    load = drive(port, itertools.takewhile(lambda _: time.perf_counter() < end, requests), CLIENTS)
    if load.wrong:
        raise SystemExit(f"{path} failed: {load.wrong[0][1:]}")
    return len(load.latencies) / load.seconds, 1e3 * float(np.percentile(load.latencies, 99))


def clients(folder: Path, texts: list[str], seconds: float, infinity: str | None) -> list[tuple]:
    rows = [{"rows": [{"text": text}]} for text in texts]
    inputs = [{"input": [text]} for text in texts]
    figures = {}
    with running(folder, sys.executable, "-m", "benchmarks.serving_peers") as (port, _):
        for route in json.loads((folder / "routes.json").read_text()):
            figures[f"sentence-transformers, {route[1:]}"] = throughput(port, route, rows, seconds)
    best = max(rate for rate, _ in figures.values())
    if infinity:
        options = ["--model-id", MODEL, "--host", "127.0.0.1", "--device", "cpu", "--log-level", "warning"]
        options += ["--no-bettertransformer", "--no-model-warmup"]
        with running(folder, infinity, "v2", *options) as (port, _):
            figures["infinity-emb, /embeddings"] = throughput(port, "/embeddings", inputs, seconds)
    for package in PACKAGES:
        with running(folder, sys.executable, "-m", "featurestore", "serve", package) as (port, _):
            figures[f"fstore, {package}"] = throughput(port, "/predict", rows, seconds)
            if infinity:
                figures[f"fstore, {package}, /v1/embeddings"] = throughput(port, "/v1/embeddings", inputs, seconds)
    return [(name, rate, rate / best, slowest) for name, (rate, slowest) in figures.items()]


def soak_requests(folder: Path) -> Iterator[Request]:
    """An endless mix. Each check holds a reply to what the store and the saved run give for that very row."""
    import featurestore

    store = featurestore.open(folder / "store")
    stored = store.read("minilm:text")
    shares = featurestore.SavedClassifier(store, featurestore.list_runs(store)[0])(stored.vectors)
    texts = {row["id"]: row["text"] for row in made_up_rows()}
    rng = random.Random(0)

    def fits(wanted, pick):
        return lambda status, body: status == 200 and np.allclose(pick(json.loads(body)), wanted, atol=1e-4)

    def fails(wanted):
        return lambda status, body: status == wanted and "error" in json.loads(body)

    def unpacked(reply):
        return np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), "<f4")

    def second_line(reply):
        return reply["probabilities"][1] if list(reply["skipped"]) == ["0"] else np.nan

    for number in itertools.count():
        at = rng.randrange(len(stored))
        name = stored.ids[at]
        row = {"text": texts[name]}
        embedding = {"model": "fp32", "input": row["text"], "encoding_format": "base64"}
        search = {"feature": "minilm:text", "text": row["text"], "k": 1}
        mix = [
            (70, "/predict", {"rows": [row]}, fits(shares[at], lambda reply: reply["probabilities"][0])),
            (8, "/predict", {"rows": [{"text": " "}, row]}, fits(shares[at], second_line)),
            (8, "/v1/embeddings", embedding, fits(stored.vectors[at], unpacked)),
            (2, f"/vectors?feature=minilm:text&id={name}", None, fits(stored.vectors[at], lambda r: r["vectors"][0])),
            (1, "/search", search, fits(int(name), lambda reply: int(reply["hits"][0]["id"]))),
            (3, "/predict", b'{"rows": [%d' % number, fails(400)),
            (3, "/predict", {"rows": [{f"column{number}": "a"}]}, fails(422)),
            (2, "/predict", {"rows": [row], "model": f"model{number}"}, fails(404)),
            (1, "/predict", {"rows": [0] * 3000}, fails(413)),
            (2, f"/path{number}", None, fails(404)),
        ]
        [(_, path, body, check)] = rng.choices(mix, [weight for weight, *_ in mix])
        yield Request(http(path, body), check)


def soak(folder: Path, count: int) -> None:
    def store_files():
        return {path: path.stat().st_size for path in (folder / "store").rglob("*")}

    before = store_files()
    requests = soak_requests(folder)
    lines = []
    wrong = []
    with running(folder, sys.executable, "-m", "featurestore", "serve", "fp32", "--store", "store") as (port, server):
        for tenth in range(1, 11):
            load = drive(port, itertools.islice(requests, count // 10), CLIENTS)
            wrong += load.wrong
            lines.append((tenth * (count // 10), len(wrong), server.memory_info().rss / 1e6))
    report(lines, ["requests", "wrong replies", "server's memory, MB"], floatfmt=".1f", intfmt=",")
    growth = lines[-1][2] - lines[1][2]
    is_unchanged = store_files() == before
    print(
        f"\nAfter the first fifth, memory grew by {growth:.1f} MB. The store is {'un' if is_unchanged else ''}changed."
    )
    if wrong or not is_unchanged or (growth > FLAT_MEGABYTES and count >= 10_000):
        raise SystemExit(f"The soak failed. {[(each[0].data[:200], each[1], each[2][:200]) for each in wrong[:3]]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--soak", type=int, nargs="?", const=100_000, metavar="REQUESTS")
    parser.add_argument("--infinity", metavar="PROGRAM", help="infinity_emb, in an environment of its own")
    parser.add_argument("--folder", type=Path, help="keep the store and the packages here, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).absolute()
        os.environ["FSTORE_CACHE"] = str(folder / "cache")
        if not (folder / "classifier.joblib").exists():
            elsewhere(prepare, folder, PACKAGES)
        if options.soak:
            return soak(folder, options.soak)
        texts = [row["text"] for row in made_up_rows()]
        random.Random(0).shuffle(texts)
        lines = one_text(folder, texts[: 10 if options.quick else 200], 1 if options.quick else 2)
        report(lines, ["one text", "median, ms", "as fast", "cold start, s", "as soon"], floatfmt=".2f")
        print()
        lines = clients(folder, texts, 0.5 if options.quick else 4, options.infinity)
        return report(lines, [f"{CLIENTS} clients", "requests/s", "ratio", "p99, ms"], floatfmt=".2f")


if __name__ == "__main__":
    main()
