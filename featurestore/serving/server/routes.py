"""What each route does. The event loop only parses and replies: all else runs on the batcher's threads."""

import base64
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
import numpy as np
from fastapi import Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from featurestore.engine.resident import Outcome
from featurestore.errors import InputError, NotFoundError
from featurestore.serving.models.model import ResidentModel
from featurestore.serving.rows import named_cells, read_cell
from featurestore.serving.server import limits, messages
from featurestore.serving.server.batching import Batcher
from featurestore.serving.server.catalog import Catalog, TextFeature, Tower
from featurestore.serving.server.guard import BODY, Metrics
from featurestore.serving.server.messages import Refusal, parse

if TYPE_CHECKING:
    from featurestore.serving.server.features import ServedStore

INLINE_ROWS = 16  # a reply with more vectors would hold up the event loop


class Routes:
    def __init__(self, catalog: Catalog, batcher: Batcher, metrics: Metrics) -> None:
        self._catalog = catalog
        self._batcher = batcher
        self._metrics = metrics

    async def predict(self, request: Request) -> Response:
        """Label rows with a package. A bad row fails only itself; if every row is bad, the status is 422."""
        body = parse(request.scope[BODY], messages.PredictRequest)
        model = self._catalog.model(body.model)
        lines = await self._batcher.run(_Answering(model), [row.value for row in body.rows])
        skipped = {place: line.problem for place, line in enumerate(lines) if line.problem}
        if len(skipped) == len(lines):
            raise Refusal(422, f"No row can be answered. The first: {skipped[0]}.", "bad_rows")
        predicted = [line.predicted for line in lines]
        probabilities = [line.probabilities for line in lines]
        lacks = {place: line.lack for place, line in enumerate(lines) if line.lack}
        return _reply(
            messages.PredictReply(model.name, model.version, model.classes, predicted, probabilities, skipped, lacks)
        )

    async def embeddings(self, request: Request) -> Response:
        """Embed texts, as OpenAI's API does. A text past the model's limit is treated as in training."""
        body = parse(request.scope[BODY], messages.EmbeddingsRequest)
        feature = self._catalog.text_feature(body.model)
        texts = [body.input] if isinstance(body.input, str) else [row.value for row in body.input]
        contents = [(_input_text(text, place),) for place, text in enumerate(texts)]
        results = await self._batcher.run(_Counting(feature.tower), contents)
        reply = partial(_embeddings_reply, body, feature, results)
        return reply() if len(results) <= INLINE_ROWS else await self._batcher.call(reply)

    async def search(self, request: Request) -> Response:
        """Find the stored rows that are nearest to a row, a vector, a text or an image."""
        body = parse(request.scope[BODY], messages.SearchRequest)
        store = self._store()
        query = await self._batcher.call(partial(store.query, body))
        vector = query.vector
        if query.encoder:
            [outcome] = await self._batcher.run(Tower(query.encoder, query.tower), [query.content])
            vector = _vector(outcome, query.rows.view, "The query")
        assert vector is not None
        return _reply(await self._batcher.call(partial(store.search, body, query, vector)))

    async def vectors(
        self, feature: str, id: Annotated[list[str], Query()], split: str | None = None, dataset: str | None = None
    ) -> Response:
        """Read the stored vectors of some rows. `id` repeats."""
        if len(id) > limits.ROWS:
            raise messages.too_many_rows()
        store = self._store()
        return await self._batcher.call(lambda: _reply(store.vectors(feature, id, split, dataset)))

    async def models(self) -> Response:
        """List what /predict and /v1/embeddings take as their `model`."""
        entry = partial(messages.ModelEntry, created=self._catalog.created, owned_by="fstore")
        entries = [
            entry(name, each.version, "/predict", columns=dict(each.columns), task=each.task, classes=each.classes)
            for name, each in self._catalog.models.items()
        ]
        entries += [entry(name, each.version, "/v1/embeddings") for name, each in self._catalog.text_features().items()]
        return _reply(messages.ModelsReply(entries))

    async def health(self) -> Response:
        """It answers once everything is loaded, and needs no token."""
        return _reply(messages.Health("ok"))

    async def metrics(self) -> Response:
        """Requests, their times, batches, the queue and the process, for Prometheus."""
        self._metrics.queued_rows.set(self._batcher.accepted_rows)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _store(self) -> "ServedStore":
        if self._catalog.store is None:
            raise NotFoundError("This server has no store. Start it with `fstore serve --store PATH`.")
        return self._catalog.store


class _Line(NamedTuple):
    predicted: Any
    probabilities: list[float] | None
    problem: str | None
    lack: str | None = None


@dataclass(frozen=True)
class _Answering:
    """The work of /predict, for one version of one model."""

    model: ResidentModel

    def __call__(self, rows: list[Any]) -> list[_Line]:
        result = self.model.answer([self._checked(row) for row in rows])
        shares = [None] * len(rows) if result.probabilities is None else result.probabilities.tolist()
        lines = [_Line(*pair, None) for pair in zip(result.predicted.tolist(), shares, strict=True)]
        for place, problem in result.skipped.items():
            lines[int(place)] = _Line(None, None, problem.encode(errors="replace").decode())
        for place, lack in result.partial.items():
            lines[int(place)] = lines[int(place)]._replace(lack=lack)
        return lines

    def _checked(self, row: Any) -> dict[str, Any]:
        """A row within the limits, whose images are bytes, so that no string can be taken for a path.

        A cell that fails is replaced by its error, which the model then gives as the row's reason.
        """
        columns = self.model.columns
        try:
            cells = named_cells(row, columns)
            for column, cell in cells.items():
                if columns[column] == "image":
                    cells[column] = messages.image_bytes(cell, column) if cell else None
                else:
                    _check_length(cell, column)
        except InputError as error:
            return dict.fromkeys(columns, InputError(error.args[0]))
        return cells


@dataclass(frozen=True)
class _Counting:
    """The work of /v1/embeddings: each text's outcome, and its tokens."""

    tower: Tower

    def __call__(self, contents: list[Any]) -> list[tuple[Outcome, int]]:
        return list(zip(self.tower(contents), self.tower.encoder.count_tokens(contents), strict=True))


def _check_length(cell: Any, column: str) -> None:
    if isinstance(cell, str) and len(cell) > limits.TEXT_CHARACTERS:
        raise InputError(f"{column} is over the limit of {limits.TEXT_CHARACTERS:,} characters")


def _input_text(text: Any, place: int) -> str:
    if not isinstance(text, str):
        raise InputError(f"input[{place}] is no text. Send texts, since token ids would be another tokenizer's.")
    _check_length(text, f"input[{place}]")
    return read_cell(text, f"input[{place}]", "text")


def _vector(outcome: Outcome, view: str, what: str) -> np.ndarray:
    if isinstance(outcome, str):
        raise InputError(f"{what} can't be embedded: {outcome}.")
    return outcome[view]


def _embeddings_reply(body: messages.EmbeddingsRequest, feature: TextFeature, results: Any) -> Response:
    data = []
    for place, (outcome, _) in enumerate(results):
        vector = _vector(outcome, feature.view, f"input[{place}]").astype("<f4")
        if body.dimensions not in (None, len(vector)):
            raise InputError(f"This encoder's vectors have {len(vector)} numbers. Leave out `dimensions`.")
        numbers = base64.b64encode(vector.tobytes()).decode() if body.encoding_format == "base64" else vector.tolist()
        data.append(messages.Embedding(place, numbers))
    tokens = sum(count for _, count in results)
    usage = messages.Usage(tokens, tokens)
    return _reply(messages.EmbeddingsReply(body.model or "", feature.version, data, usage))


def _reply(message: msgspec.Struct) -> Response:
    return Response(msgspec.json.encode(message), media_type="application/json")
