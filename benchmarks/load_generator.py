"""HTTP clients on bare sockets, so that the load takes little of the cores that it shares with the server."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import uvloop


class Request(NamedTuple):
    data: bytes
    check: Callable[[int, bytes], object]  # given the reply's status and body; false if it is not this request's


class Load(NamedTuple):
    seconds: float
    latencies: list[float]
    wrong: list[tuple[Request, int, bytes]]


def http(path: str, body: Any = None, host: str = "localhost") -> bytes:
    """A GET, or with a body a POST."""
    if body is None:
        return f"GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {host}\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    return head.encode() + b"\r\n\r\n" + data


def drive(port: int, requests: Iterator[Request], clients: int) -> Load:
    """Each client keeps a connection to 127.0.0.1, and sends the next request as soon as it has a reply."""
    latencies = []
    wrong = []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request in requests:
            sent = time.perf_counter()
            writer.write(request.data)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
            latencies.append(time.perf_counter() - sent)
            status = int(head[9:12])
            if not request.check(status, body):
                wrong.append((request, status, body))
        writer.close()

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    started = time.perf_counter()
    uvloop.run(all_clients())
    return Load(time.perf_counter() - started, latencies, wrong)
