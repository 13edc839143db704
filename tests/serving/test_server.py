"""The server, on 127.0.0.1 and through real clients."""

import asyncio
import base64
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from transformers import AutoTokenizer

import featurestore
from featurestore import InputError
from featurestore.serving.server import limits
from featurestore.serving.server.access import check_access
from featurestore.serving.server.batching import Batcher
from featurestore.serving.server.messages import Refusal
from tests.engine.tiny import checkpoint
from tests.expected import may_warn
from tests.serving import shop

pytestmark = [pytest.mark.slow, may_warn("Text was truncated")]


@pytest.fixture(scope="module")
def runs(store, home):
    """A run with encoders, which is served from the store, and two that need none, as packages."""
    [both] = featurestore.logistic(store, "words:claim+eyes:photo")
    [tags] = featurestore.logistic(store, "mine:claim", target="tags")
    [price] = featurestore.ridge(store, "mine:claim", target="price")
    featurestore.package(store, tags, home / "tags")
    featurestore.package(store, price, home / "price")
    return {both.id: both, "tags": tags, "price": price}


@pytest.fixture(scope="module")
def client(store, runs, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("featurestore.serving.server.serve.REFRESH_SECONDS", 3600)
        server = featurestore.serve(next(iter(runs)), home / "tags", home / "price", store=store, port=0, wait=False)
        with server, connected(server.url) as opened:
            opened.server = server
            yield opened


@pytest.fixture(scope="module")
def sent(rows):
    """The rows as a request holds them."""
    pairs = zip(rows, shop.own_vectors(rows).tolist(), strict=True)
    return [row | {"photo": encoded(Path(row["photo"]).read_bytes()), "mine:claim": vector} for row, vector in pairs]


def connected(url):
    return httpx.Client(base_url=url, trust_env=False, timeout=60)


def encoded(data):
    return base64.b64encode(data).decode()


def png(width, height):
    file = io.BytesIO()
    Image.new("1", (width, height)).save(file, "PNG")
    return encoded(file.getvalue())


def refusal(reply):
    return reply.status_code, reply.json()["error"]["message"]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_concurrent_requests_get_their_own_rows_answers(client, runs, sent, home):
    before = shop.files(home / "store")
    for name, run in runs.items():

        def ask(row, name=name):
            return client.post("/predict", json={"model": name, "rows": [{"claim": ""}, row]}).json()

        with ThreadPoolExecutor(6) as threads:
            replies = list(threads.map(ask, shop.scored_rows(sent, run)))
        columns = ([reply[key][1] for reply in replies] for key in ("predicted", "probabilities"))
        shop.assert_same_answers(*columns, run)
        assert all(reply["predicted"][0] is None and list(reply["skipped"]) == ["0"] for reply in replies)
    assert replies[0]["version"] == featurestore.load(home / "price").version
    assert shop.files(home / "store") == before
    assert 'fstore_requests_total{route="/predict",status="200"} 54.0' in client.get("/metrics").text


def test_a_bad_cell_fails_only_its_row_and_no_path_is_read(client, runs, sent, rows, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 10_000)
    monkeypatch.setattr(limits, "TEXT_CHARACTERS", 1000)
    cells = [
        ("photo", rows[0]["photo"], "paths and URLs are never read"),
        ("photo", f"{client.base_url}/health", "paths and URLs are never read"),
        ("photo", {"bytes": None, "path": rows[0]["photo"]}, "paths and URLs are never read"),
        ("photo", png(101, 100), "10,000 pixels"),
        ("photo", png(1, 501), "500 times"),
        ("photo", sent[0]["photo"][:200], "damaged"),
        ("claim", "x" * 1001, "1,000 characters"),
        ("claim", "half \ud83d", "Unicode"),
        ("claim", float("nan"), "empty"),
        ("claim", ["a", "list"], "must be a text"),
    ]
    given = [sent[0] | {column: cell} for column, cell, _ in cells]
    given += [None, sent[0] | {"photo": "data:image/png;base64," + sent[0]["photo"]}]
    reply = client.post("/predict", content=json.dumps({"model": next(iter(runs)), "rows": given})).json()
    assert reply["predicted"] == [None] * 11 + ["red"]
    for place, (_, _, words) in enumerate(cells):
        assert words in reply["skipped"][str(place)]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/predict", "{", 400, "not JSON"),
        ("/predict", b"\xff\xfe\xfd", 400, "not JSON"),
        ("/predict", "[" * 100_000, 400, "The body"),
        ("/predict", {"rows": []}, 400, "rows"),
        ("/predict", {"rows": ["a"]}, 400, "Give the request a `model`"),
        ("/predict", {"model": "tag", "rows": ["a"]}, 404, "Did you mean 'tags'"),
        ("/predict", {"model": "tags", "rows": [[1, 2]]}, 422, "3 numbers, not 2"),
        ("/predict", '{"rows": [' + "0," * 2049 + "never read", 413, "2,048 rows"),
        ("/search", {"feature": "words:claim"}, 400, "one query"),
        ("/search", {"feature": "words:claim", "vector": [1]}, 400, "64 finite numbers"),
        ("/search", {"feature": "words:claim", "id": "r0", "k": 0}, 400, "k"),
        ("/search", {"feature": "mine:claim", "text": "a"}, 400, "imported"),
        ("/search", {"feature": "other:claim", "text": "a"}, 404, "other"),
        ("/nowhere", {}, 404, "openapi.json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_told_why(client, path, body, status, words):
    got, message = refusal(client.post(path, content=json.dumps(body) if isinstance(body, dict) else body))
    assert got == status
    assert words in message


def test_a_large_body_is_refused_before_it_is_sent(client, monkeypatch):
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    assert client.post("/predict", content=iter([b" " * 600] * 2)).status_code == 413
    monkeypatch.setattr(limits, "QUEUED_BYTES", 100)
    assert client.post("/predict", content=b" " * 101).status_code == 503
    assert client.post("/predict", content=b" " * 100).status_code == 400  # the refused ones hold nothing


def test_openais_client_gets_embeddings_usage_and_errors(client, store, rows):
    texts = [row["claim"] for row in rows[:20]]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("bert"))
    tokens = sum(len(tokenizer(f"query: {text}", truncation=True, max_length=64).input_ids) for text in texts)
    transport = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{client.server.url}/v1", api_key="none", http_client=transport, max_retries=0) as api:
        for options in ({}, {"encoding_format": "float"}):  # by default it asks for base64
            reply = api.embeddings.create(model="shop/words:claim", input=texts, **options)
            wanted = store.read("words:claim").vectors[:20]
            np.testing.assert_allclose([each.embedding for each in reply.data], wanted, atol=1e-4)
            assert reply.usage.total_tokens == tokens
        assert "shop/words:claim:mean-l1" in [model.id for model in api.models.list()]
        with pytest.raises(openai.NotFoundError, match="No text encoder 'minilm' is loaded"):
            api.embeddings.create(model="minilm", input="a")
        for options, words in [({"input": [[1, 2]]}, "token ids"), ({"input": ""}, "empty"), ({"dimensions": 3}, "64")]:
            with pytest.raises(openai.BadRequestError, match=words):
                api.embeddings.create(**{"model": "shop/words:claim", "input": "a"} | options)


def test_search_and_vectors_equal_the_stores(client, store, rows, sent):
    stored = store.read("words:claim")
    south = np.array([row["shop"] == "south" for row in rows])
    distances, places = NearestNeighbors(n_neighbors=3).fit(stored.vectors[south]).kneighbors(stored.vectors[:1])
    for query in ({"text": rows[0]["claim"]}, {"id": "r0"}, {"vector": stored.vectors[0].tolist()}):
        reply = client.post("/search", json={"feature": "words:claim", "k": 3, "where": {"shop": "south"}} | query)
        assert [hit["id"] for hit in reply.json()["hits"]] == stored.ids[south][places[0]].tolist()
        assert [hit["distance"] for hit in reply.json()["hits"]] == pytest.approx(distances[0], abs=1e-3)
    by_image = client.post("/search", json={"feature": "eyes:photo", "image": sent[7]["photo"]}).json()
    assert by_image["hits"][0]["id"] == "r7"
    assert len(client.post("/search", json={"feature": "eyes:photo", "text": "red"}).json()["hits"]) == 10

    reply = client.get("/vectors", params={"feature": "words:claim", "id": ["r5", "r3"]}).json()
    np.testing.assert_array_equal(np.float32(reply["vectors"]), stored.vectors[[5, 3]])
    assert reply["version"] == {"train": 1, "val": 1, "test": 1}
    assert client.get("/vectors", params={"feature": "words:claim", "id": "absent"}).status_code == 404
    assert refusal(client.get("/vectors", params={"feature": "words:claim"}))[0] == 400


def test_the_schema_describes_every_route(client):
    schema = client.get("/openapi.json").json()
    assert {"/predict", "/v1/embeddings", "/search", "/vectors", "/health", "/metrics"} <= schema["paths"].keys()
    for reference in set(json.dumps(schema).split('"$ref": "#/components/schemas/')[1:]):
        assert reference.partition('"')[0] in schema["components"]["schemas"]
    assert schema["components"]["schemas"]["PredictRequest"]["required"] == ["rows"]


@pytest.mark.filterwarnings("ignore:The recipe of:featurestore.FstoreWarning")
def test_new_versions_are_picked_up(rows, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("featurestore.serving.server.serve.REFRESH_SECONDS", 0.05)
    store = featurestore.open(tmp_path / "store")
    store.add_dataset("shop", rows[:45], label="label", text="claim", image="")
    featurestore.materialize(store, checkpoint("bert"), precision="fp32")
    [run] = featurestore.logistic(store, "table:price")
    first = featurestore.package(store, run, tmp_path / "live")
    with featurestore.serve(first.folder, store=store, port=0, wait=False) as server, connected(server.url) as client:

        def predicted_by():
            return client.post("/predict", json={"rows": [{"price": 0.5}]}).json()["version"]

        def search():
            return client.post("/search", json={"feature": "bert:claim", "text": rows[0]["claim"]})

        assert predicted_by() == first.version
        second = featurestore.package(store, featurestore.svm(store, "table:price")[0], first.folder)
        until(lambda: predicted_by() == second.version)
        (first.folder / "classifier.npz").write_bytes(b"half a copy")
        until(lambda: "Still serving" in caplog.text)
        assert predicted_by() == second.version

        assert search().json()["version"]["train"] == 1
        featurestore.materialize(store, "bert", prompt="passage: {text}")
        until(lambda: search().status_code == 200)
        assert search().json()["version"]["train"] == 2
        assert search().json()["hits"][0]["distance"] == pytest.approx(0, abs=1e-3)


def test_loopback_checks_the_host_and_a_token_is_enforced(client, runs, home):
    assert client.get("/health", headers={"host": "localhost:1"}).json() == {"status": "ok"}
    for headers in ({"host": "shop.example"}, {"host": "127.0.0.1.example"}, {"origin": "https://shop.example"}):
        assert client.get("/health", headers=headers).status_code == 403
    with (
        featurestore.serve(home / "tags", token="secret", port=0, wait=False) as server,
        connected(server.url) as other,
    ):
        for header, status in [("", 401), ("Bearer wrong", 401), ("Basic secret", 401), ("Bearer secret", 200)]:
            assert other.get("/metrics", headers={"authorization": header}).status_code == status
        assert other.get("/health").status_code == 200
        no_store = other.get("/vectors?feature=a:b&id=1", headers={"authorization": "Bearer secret"})
        assert "has no store" in refusal(no_store)[1]
    with pytest.raises(InputError, match="Choose another"):
        featurestore.serve(home / "tags", port=client.base_url.port)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "shop.example"])
def test_any_other_address_needs_a_token(host, monkeypatch):
    monkeypatch.delenv("FSTORE_TOKEN", raising=False)
    monkeypatch.setattr("featurestore.serving.server.serve._bound", lambda *_: pytest.fail("It went on to listen."))
    with pytest.raises(InputError, match="needs a bearer token"):
        featurestore.serve("any", host=host)
    check_access(host, "secret")


def test_waiting_rows_are_joined_a_fault_is_its_own_and_a_full_queue_refuses(monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_ROWS", 4)
    started = threading.Event()
    go_on = threading.Event()
    batches = []

    def work(numbers):
        batches.append(numbers)
        started.set()
        go_on.wait()
        return [12 // number for number in numbers]

    async def requests():
        first = asyncio.create_task(batcher.run(work, [1]))
        await asyncio.to_thread(started.wait)
        others = [asyncio.create_task(batcher.run(work, numbers)) for numbers in ([2, 3], [0], [4])]
        await asyncio.wait(others[-1:])
        go_on.set()
        return await asyncio.gather(first, *others, return_exceptions=True)

    batcher = Batcher(1, lambda size: None)
    alone, joined, faulty, refused = asyncio.run(requests())
    batcher.close()
    assert batches[:2] == [[1], [2, 3, 0]]
    assert [alone, joined] == [[12], [6, 4]]
    assert isinstance(faulty, ZeroDivisionError)
    assert isinstance(refused, Refusal) and refused.status == 429
    assert batcher.accepted_rows == 0


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_finishes_what_was_accepted(runs, home):
    command = [sys.executable, "-m", "featurestore", "serve", str(home / "price"), "--port", "0"]
    body = json.dumps({"rows": [[0, 0, 1]]}).encode()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            listening = next(line for line in process.stderr if line.startswith("Listening"))
            address = ("127.0.0.1", int(listening.strip(".\n").rpartition(":")[2]))

            def is_closed():
                with socket.socket() as probe:
                    return probe.connect_ex(address) != 0

            with socket.create_connection(address) as connection, connection.makefile("rb") as reply:
                headers = f"Host: localhost\r\nExpect: 100-continue\r\nContent-Length: {len(body)}"
                connection.sendall(f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n".encode())
                assert b"100 Continue" in reply.readline()
                process.send_signal(signal.SIGTERM)
                until(is_closed)
                connection.sendall(body)
                assert json.loads(reply.read().rpartition(b"\r\n")[2])["predicted"][0] == pytest.approx(6.5, abs=2)
            assert process.wait(60) == 0
        finally:
            process.kill()
