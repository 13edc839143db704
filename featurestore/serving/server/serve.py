"""`featurestore.serve`: load, listen, and stop without dropping what was accepted."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from featurestore.errors import FstoreError, InputError
from featurestore.serving.load import File, package_folder
from featurestore.serving.models.model import Placement
from featurestore.serving.server.access import check_access
from featurestore.serving.server.batching import Batcher
from featurestore.serving.server.catalog import Catalog
from featurestore.util.arguments import public

if TYPE_CHECKING:
    from featurestore.evaluation.runs.run import Run
    from featurestore.serving.server.features import ServedStore
    from featurestore.store import Store

log = logging.getLogger(__name__)

MOST_BATCHES = 4  # at once; further cores share in those
REFRESH_SECONDS = 3.0
BACKLOG = 2048


class Server:
    """A running server, as `serve(wait=False)` returns it. It is a context manager, which closes it.

    Attributes:
        url: Where it listens, such as `"http://127.0.0.1:8000"`.
    """

    def __init__(self, catalog: Catalog, listener: socket.socket, host: str, token: str | None, threads: int) -> None:
        import uvicorn

        from featurestore.serving.server.app import make_app
        from featurestore.serving.server.guard import Metrics

        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        self._catalog = catalog
        self._stopping = threading.Event()
        metrics = Metrics()
        self._batcher = Batcher(threads, metrics.batch_rows.observe)
        config = uvicorn.Config(
            make_app(catalog, self._batcher, metrics, host, token),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            access_log=False,
            log_config=None,
            backlog=BACKLOG,
        )
        self._uvicorn = uvicorn.Server(config)
        listener.listen(BACKLOG)  # from now on a client's connection waits, and is not refused
        self._listening = threading.Thread(target=self._listen, args=(listener,), daemon=True)
        self._listening.start()
        self._watching = threading.Thread(target=self._watch, daemon=True)
        self._watching.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop listening, and return once the requests that were accepted have their replies."""
        self._stopping.set()
        self._uvicorn.should_exit = True
        self._listening.join()
        self._batcher.close()
        self._watching.join()

    def wait(self) -> None:
        """Serve until SIGTERM or Ctrl-C, and then close."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGTERM, lambda *_: setattr(self._uvicorn, "should_exit", True))
                stack.callback(signal.signal, signal.SIGTERM, before)
            stack.callback(self.close)
            log.info("Listening on %s.", self.url)
            while not self._stopping.wait(0.5):  # with no timeout, Windows would never see Ctrl-C
                pass

    def _listen(self, listener: socket.socket) -> None:
        try:
            with listener:
                self._uvicorn.run([listener])
        finally:
            self._stopping.set()

    def _watch(self) -> None:
        while not self._stopping.wait(REFRESH_SECONDS):
            self._catalog.refresh()


@public
def serve(
    *packages: "File | Run",
    store: "Store | File | None" = None,
    model: str | Sequence[str] = (),
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    wait: bool = True,
) -> Server:
    """Serve packages and a store over HTTP: predictions, embeddings, stored vectors and search.

    Args:
        *packages: Package folders. With a store, also runs or their ids.
        store: A store whose vectors and rows may be read and searched. By default, none is served.
        model: The store's models to load, for queries by text or image. By default, all below the 7B class.
        host: The address to listen on. Any but a loopback one needs a token.
        port: The port, or 0 for any free one.
        token: What clients must send as their bearer token. By default, `$FSTORE_TOKEN` if that is set.
        device: As for `load`.
        trust_remote_code: Whether to run the code that a checkpoint brings with it.
        wait: Return only after SIGTERM or Ctrl-C. With False, it serves on other threads until it is closed.

    Returns:
        The server.

    Example:
        ```python
        from urllib.request import urlopen

        with featurestore.serve(store="store", model="minilm", port=0, wait=False) as server:
            with urlopen(f"{server.url}/search", b'{"feature": "minilm:claim", "text": "a flood", "k": 1}') as reply:
                print(reply.read())
        ```
    """
    if token is None:
        token = os.environ.get("FSTORE_TOKEN") or None
    check_access(host, token)
    _check_installed()
    models = [model] if isinstance(model, str) else list(model)
    if store is None and (models or not packages):
        raise InputError("Name a package to serve, or a store with --store. Only a store has models for --model.")
    cores = Placement().cores
    batches = min(cores, MOST_BATCHES)
    placement = Placement(device, trust_remote_code, threads=cores - batches + 1)
    with ExitStack() as stack:
        listener = stack.enter_context(_bound(host, port))  # first, so that a taken port is known before a long load
        catalog = Catalog(packages, None if store is None else _served(store, models, placement), placement)
        server = Server(catalog, listener, host, token, batches)
        stack.pop_all()
    for name, each in catalog.models.items():
        log.info("Serving %s at version %s.", name, each.version)
    if wait:
        from threadpoolctl import threadpool_limits

        with threadpool_limits(placement.threads, "blas"):  # its spare threads would spin on the batches' cores
            server.wait()
    return server


def needs_store(packages: Sequence[str]) -> bool:
    """Whether these arguments of the command mean nothing without a store."""
    return not packages or not all(map(package_folder, packages))


def _check_installed() -> None:
    try:
        import fastapi  # noqa: F401
        import prometheus_client  # noqa: F401
        import uvicorn  # noqa: F401
    except ImportError as error:
        raise FstoreError(f"Serving needs {error.name}. In the checkout, run: pip install '.[serve]'") from error


def _served(store: "Store | File", models: Sequence[str], placement: Placement) -> "ServedStore":
    from featurestore.serving.server.features import ServedStore
    from featurestore.store import open as open_store

    return ServedStore(open_store(store), models, placement)


def _bound(host: str, port: int) -> socket.socket:
    """A socket that has its address, and doesn't listen yet."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        if os.name == "posix":  # elsewhere it would let two servers share a port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"Can't listen on {host}:{port}: {error}. Choose another --port or --host.") from error
    return listener
