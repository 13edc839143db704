"""What only S3 can get wrong. The rest of the suite runs there too."""

import io
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import obstore.store
import pytest
from numpy.testing import assert_array_equal

import featurestore
from featurestore.errors import NotFoundError, StorageError
from featurestore.store.io import arrays
from featurestore.util import s3
from tests.s3_server import ACCESS_KEY, SECRET_KEY, S3Server, environment, use_environment
from tests.store.fakes import add_rows, claims_of, embed, make_rows, vectors
from tests.store.files import restore, snapshot

ROWS = make_rows(12, ["train"])


class CarelessServer(BaseHTTPRequestHandler):
    """Accepts every write, whatever its conditions."""

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.written.append(self.path)
        self.reply(200)

    def do_GET(self):
        self.reply(200, b"<ListBucketResult/>") if "list-type" in self.path else self.reply(404)

    def do_DELETE(self):
        self.reply(403)

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(handler, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.written = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_environment(monkeypatch, environment(server.server_port))
        try:
            yield server
        finally:
            server.shutdown()


def test_a_server_that_ignores_conditional_writes_is_refused(monkeypatch, tmp_path):
    with serving(CarelessServer, monkeypatch) as server, pytest.raises(StorageError, match="ignores conditional"):
        add_rows(featurestore.open("s3://bucket/store"), ROWS, tmp_path)
    assert [path[-4:] for path in server.written] == [".tmp", ".tmp"]


@pytest.mark.slow
def test_a_server_that_stops_mid_publish_leaves_no_half_version(s3_server, monkeypatch, tmp_path, small_chunks):
    monkeypatch.setattr(s3, "RETRIES", 1)
    with S3Server(tmp_path) as server:
        use_environment(monkeypatch, server.environment)
        store = featurestore.open(server.new_url())
        add_rows(store, ROWS, tmp_path)
        with monkeypatch.context() as patch, pytest.raises(StorageError, match="server is up") as failure:
            describe = arrays.Array.metadata_file
            patch.setattr(arrays.Array, "metadata_file", lambda array: server.stop() or describe(array))
            embed(store)
        assert str(failure.value).count("\n") == 1
        server.start()
        assert store.storage.walk("news/fake/claim/train/v1/mean")
        with pytest.raises(NotFoundError):
            store.read("fake:claim")
        assert embed(store) == []
        assert_array_equal(store.read("fake:claim").vectors, vectors(claims_of(ROWS)))


def test_credentials_reach_no_file_or_message(s3_url, cli, monkeypatch, tmp_path):
    store = featurestore.open(s3_url)
    add_rows(store, ROWS, tmp_path)
    embed(store)
    text = b"".join(snapshot(store).values()).decode("latin-1") + cli("show", "fake:claim", "--store", s3_url)
    assert "doesn't exist" in cli("ls", "--store", "s3://no-such-bucket/x", fails=True)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET_KEY}-wrong")
    text += cli("ls", "--store", s3_url, fails=True)
    assert "SignatureDoesNotMatch" in text
    assert ACCESS_KEY not in text
    assert SECRET_KEY not in text


@pytest.mark.slow
def test_listings_go_past_the_first_page(s3_url):
    files = {f"_fstore/many/{number}": b"x" for number in range(1010)}
    storage = restore(featurestore.open(s3_url), files).storage
    assert {entry.path for entry in storage.walk("_fstore/many")} == set(files)
    storage.erase("_fstore/many")
    assert storage.walk("_fstore") == []


def test_a_store_copied_file_by_file_between_a_folder_and_s3_opens_whole(s3_url, tmp_path):
    first = featurestore.open(tmp_path / "first")
    add_rows(first, ROWS, tmp_path)
    embed(first)
    first.tag("t")
    client, prefix = s3.client_for(s3_url)
    for path in filter(Path.is_file, (tmp_path / "first").rglob("*")):
        client.put(f"{prefix}/{path.relative_to(tmp_path / 'first')}", path)
    embed(featurestore.open(s3_url), recipe="b")
    for item in client.list(prefix).collect():
        copy = tmp_path / "last" / item["path"].removeprefix(f"{prefix}/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(client.get(item["path"]).bytes())

    for store in map(featurestore.open, (s3_url, tmp_path / "last")):
        assert not store.verify().damaged
        assert_array_equal(store.read("fake:claim@t").vectors, vectors(claims_of(ROWS)))
        assert_array_equal(store.read("fake:claim").vectors, vectors(claims_of(ROWS), "b"))


def test_a_download_that_breaks_off_is_a_storage_error(monkeypatch):
    class BreaksOff(CarelessServer):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "100")
            self.send_header("Last-Modified", "Sat, 02 Jan 2027 10:00:00 GMT")
            self.end_headers()
            self.wfile.write(b"{")

    with serving(BreaksOff, monkeypatch), pytest.raises(StorageError, match="server is up"):
        featurestore.open("s3://bucket/store")


class SlowServer(CarelessServer):
    """Has one file, whose bytes it sends one by one, with a pause before each."""

    body = b"0123456789" * 3
    pause = 0.0
    bytes_per_reply = 30

    def do_GET(self):
        if not self.path.endswith("/file"):
            return self.reply(404)
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        self.send_response(206 if start else 200)
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Sat, 02 Jan 2027 10:00:00 GMT")
        self.send_header("Content-Length", str(len(self.body) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(self.body) - 1}/{len(self.body)}")
        self.end_headers()
        for byte in self.body[start : start + self.bytes_per_reply]:
            time.sleep(self.pause)
            self.wfile.write(bytes([byte]))
        return None


@pytest.fixture
def short_limits(monkeypatch):
    """The client's time limits, its default of 30 s included, are a sixtieth. Its own retries are off."""
    make = obstore.store.S3Store

    def scaled(bucket, client_options, retry_config, **options):
        limits = {"timeout": timedelta(seconds=30)} | (client_options or {})
        limits = {name: value / 60 if isinstance(value, timedelta) else value for name, value in limits.items()}
        return make(bucket, client_options=limits, retry_config={"max_retries": 0}, **options)

    monkeypatch.setattr(obstore.store, "S3Store", scaled)


@pytest.mark.parametrize("manner", [{"pause": 0.03}, {"bytes_per_reply": 7}], ids=["slow", "broken off"])
@pytest.mark.slow
def test_a_download_goes_on_while_bytes_come(monkeypatch, short_limits, manner):
    with serving(type("Server", (SlowServer,), manner), monkeypatch):
        assert featurestore.open("s3://bucket/store").storage.read("file") == SlowServer.body


def test_a_silent_server_is_given_up(monkeypatch, short_limits):
    given_up = threading.Event()

    class Silent(CarelessServer):
        def do_GET(self):
            given_up.wait(60) or self.reply(404)

    with serving(Silent, monkeypatch):
        with pytest.raises(StorageError, match="server is up"):
            featurestore.open("s3://bucket/store")
        given_up.set()


class ConflictingServer(CarelessServer):
    """Keeps objects, and answers the first `conflicts` writes of each with 409, as S3 does beside another request."""

    conflicts = 2

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        objects = vars(self.server).setdefault("objects", {})
        self.server.written.append(self.path)
        if self.server.written.count(self.path) <= self.conflicts:
            return self.reply(409, b"<Error><Code>ConditionalRequestConflict</Code></Error>")
        if self.headers["If-None-Match"] and self.path in objects:
            return self.reply(412)
        objects[self.path] = body
        return self.reply(200)

    def do_GET(self):
        body = vars(self.server).get("objects", {}).get(self.path)
        self.reply(404) if body is None else self.reply(200, body)


def test_a_conflict_is_tried_again_and_not_taken_for_an_existing_object(monkeypatch):
    with serving(ConflictingServer, monkeypatch):
        storage = featurestore.open("s3://bucket/store").storage
        assert storage.create("manifest", b"first")
        assert not storage.create("manifest", b"second")
        storage.write("chunk", io.BytesIO(b"rows"))
        assert (storage.read("manifest"), storage.read("chunk")) == (b"first", b"rows")
        monkeypatch.setattr(s3, "RETRIES", 1)
        with pytest.raises(StorageError, match="conflicting write"):
            storage.create("other", b"first")
