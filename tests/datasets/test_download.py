import contextlib
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import featurestore
from featurestore.datasets import limits, open_image, read_dataset
from featurestore.datasets.ingest import download
from featurestore.errors import FstoreWarning, InputError
from tests.datasets.files import as_csv, column, picture, read, split_of, write
from tests.datasets.test_published import factify
from tests.expected import may_warn


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        kind, _, number = self.path[1:].rpartition("/")
        body = picture(int(number))
        with contextlib.suppress(ConnectionError, threading.BrokenBarrierError):
            if kind in ("moved", "loop", "to-file"):
                targets = {
                    "moved": f"/ok/{number}",
                    "loop": self.path,
                    "to-file": Path("table.csv").absolute().as_uri(),
                }
                self.reply(302, b"", Location=targets[kind])
            elif kind in ("endless", "slow"):
                self.reply(200, body)
                while not self.server.closing:
                    self.wfile.write(bytes(65536 if kind == "endless" else 1))
                    time.sleep(0.01 * (kind == "slow"))
            elif kind == "together":
                self.server.barrier.wait(5)
                self.reply(200, body)
            elif kind == "cut":
                self.reply(200, body, **{"Content-Length": len(body) + 10})
            else:
                self.reply(404 if self.path in self.server.dead else 200, b"<html>" if kind == "page" else body)

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Server(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.dead = set()
        server.closing = False
        server.barrier = threading.Barrier(4)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing = True
        server.shutdown()


def table(server, *paths):
    return [{"split": "train", "text": path, "image": f"{server.url}/{path}"} for path in paths]


def images_of(dataset):
    return [row["image"].data for row in dataset.cells("train", range(dataset.size("train")))]


@pytest.mark.parametrize("again", [{}, {"download": True}])
def test_the_store_keeps_the_url_and_the_image(server, monkeypatch, again):
    monkeypatch.setattr(download, "BATCH_BYTES", 400)
    rows = table(server, *(f"ok/{n}" for n in range(5)))
    featurestore.open("store").add_dataset("d", write("a.csv", as_csv(rows)), download=True)
    shutil.rmtree("cache")
    store = featurestore.open("store")
    dataset = store.dataset("d")
    assert column(dataset, "image") == [row["image"] for row in rows]
    assert images_of(dataset) == [picture(n) for n in range(5)]
    assert open_image(dataset.shown("image", "train", [3])[0][0]).size == (8, 8)
    assert dataset.with_fresh_images(rehash=True) is dataset
    assert not store.add_dataset("d", "a.csv", **again).new_version
    assert len(server.seen) == 5


def test_links_to_one_picture_share_a_split_in_a_sample(server):
    rows = [{"id": f"{n % 10}-{n}", "image": f"{server.url}/copy{n}/{n % 10}"} for n in range(40)]
    splits = split_of(read(rows, download=True, sample=30))
    assert len({(name[0], split) for name, split in splits.items()}) == len({name[0] for name in splits})


def test_nothing_is_fetched_unless_asked(server):
    with pytest.raises(InputError, match="download=True"):
        read(table(server, "ok/1"))
    assert server.seen == []


def test_downloads_run_in_parallel_and_follow_redirects(server):
    dataset = read(table(server, *(f"together/{n}" for n in range(4)), "moved/4"), download=True)
    assert images_of(dataset) == [picture(n) for n in range(5)]


@may_warn("are not downloaded", "the same command tries them again")
def test_a_rerun_fetches_only_what_failed_and_keeps_ids(server):
    rows = table(server, "ok/1", "ok/2")
    server.dead = {"/ok/2"}
    first = read(rows, download=True)
    assert list(first.contents("image", "train").skipped.values()) == [f"image is not downloaded: {server.url}/ok/2"]
    server.seen = []
    server.dead = set()
    second = read(rows, download=True)
    assert (server.seen, second.usable("image", "train")) == (["/ok/2"], 2)
    assert column(second, "id") == column(first, "id")
    assert read(rows).digest == second.digest


@pytest.mark.slow
def test_each_failure_is_listed_with_its_reason(server, monkeypatch):
    monkeypatch.setattr(limits, "DOWNLOAD_BYTES", 200_000)
    monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 2)
    reasons = {"dead/1": "HTTP 404", "page/1": "not an image", "endless/1": "200,000 bytes", "slow/1": "2 seconds"}
    reasons |= {"loop/1": "too many redirects", "to-file/1": "protocol", "cut/1": "complete message body"}
    server.dead = {"/dead/1"}
    with pytest.warns(FstoreWarning) as caught:
        assert read(table(server, "ok/1", *reasons), download=True).usable("image", "train") == 1
    (listing,) = Path("cache/downloads").glob("failed-*.csv")
    assert "7 downloads failed" in str(caught[0].message) and listing.name in str(caught[0].message)
    for line, (path, reason) in zip(listing.read_text().splitlines()[1:], reasons.items(), strict=True):
        assert path in line and reason in line


def test_a_sample_fetches_only_its_own_images(server):
    assert read(table(server, *(f"ok/{n}" for n in range(20))), download=True, sample=3).usable("image", "train") == 3
    assert len(server.seen) == 3


@may_warn("are not downloaded", "rows lack a text or an image", "the same command tries them again")
def test_factify2_counts_dead_links_per_label(server):
    factify(None, url=server.url + "/{split}/{side}/{index}", sizes=(10, 5))
    server.dead = {"/val/claim/4"}
    dataset = read_dataset("f", "factify", format="factify2", download=True)
    assert dataset.left_out == [{"split": "test", "label": "refuted", "reason": "no claim_image", "rows": 1}]
