"""The two sides of benchmarks.serving as programs. Each imports only what its user would."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def median_seconds(predict, texts: list[str]) -> float:
    seconds = []
    for text in texts:
        started = time.perf_counter()
        predict(text)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def ours(package: str, texts: list[str]) -> dict:
    import featurestore

    model = featurestore.load(package)
    model.predict(texts[:1])
    return {"first": time.time(), "median": {package: median_seconds(lambda text: model.predict([text]), texts)}}


def theirs(texts: list[str]) -> dict:
    import joblib
    import torch

    classifier = joblib.load("classifier.joblib")
    encoder = _encoder("fp32")
    classifier.predict(encoder.encode(texts[:1]))
    result = {"first": time.time(), "median": {}}
    cores = torch.get_num_threads()
    for precision in _precisions() if len(texts) > 1 else ():
        encoder = _encoder(precision)
        for threads in {1, cores}:
            torch.set_num_threads(threads)
            median = median_seconds(lambda text, encoder=encoder: classifier.predict(encoder.encode([text])), texts)
            result["median"][f"{precision}, {threads} threads"] = median
    return result


def serve_theirs(port: int) -> None:
    """A route for each way to run it: on the event loop with every core, or on one thread a core, each with a copy."""
    import asyncio
    import queue
    from concurrent.futures import ThreadPoolExecutor

    import joblib
    import torch
    import uvicorn
    from fastapi import FastAPI, Request, Response

    classifier = joblib.load("classifier.joblib")
    cores = torch.get_num_threads()
    pool = ThreadPoolExecutor(cores)
    app = FastAPI()
    routes = []

    def answer(encoders: queue.SimpleQueue, threads: int, body: bytes) -> Response:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        encoder = encoders.get()
        shares = classifier.predict_proba(encoder.encode([row["text"] for row in json.loads(body)["rows"]]))
        encoders.put(encoder)
        reply = {"predicted": classifier.classes_[shares.argmax(axis=1)].tolist(), "probabilities": shares.tolist()}
        return Response(json.dumps(reply), media_type="application/json")

    def add_routes(precision: str) -> None:
        encoders = queue.SimpleQueue()
        for _ in range(cores):
            encoders.put(_encoder(precision))

        async def inline(request: Request) -> Response:
            return answer(encoders, cores, await request.body())

        async def threaded(request: Request) -> Response:
            return await asyncio.get_running_loop().run_in_executor(pool, answer, encoders, 1, await request.body())

        for route in (inline, threaded):
            routes.append(f"/{precision}-{route.__name__}")
            app.post(routes[-1])(route)

    for precision in _precisions():
        add_routes(precision)
    Path("routes.json").write_text(json.dumps(routes))
    uvicorn.run(app, host="127.0.0.1", port=port, access_log=False, log_level="warning")


def _precisions() -> list[str]:
    import torch

    from featurestore.models.precision import has_bf16

    return ["fp32", "bf16"] if has_bf16(torch.device("cpu")) else ["fp32"]


def _encoder(precision: str):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    transformers.logging.disable_progress_bar()
    encoder = SentenceTransformer(MODEL, device="cpu", local_files_only=True)
    return encoder.to(torch.bfloat16) if precision == "bf16" else encoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", help="time this package, and not sentence-transformers")
    parser.add_argument("--port", type=int, help="serve sentence-transformers, and time nothing")
    options = parser.parse_args()
    if options.port:
        return serve_theirs(options.port)
    texts = json.load(sys.stdin)
    return print(json.dumps(ours(options.package, texts) if options.package else theirs(texts)))


if __name__ == "__main__":
    main()
