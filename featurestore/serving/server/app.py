"""The ASGI application: routes, their errors, and their OpenAPI schema."""

from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from featurestore.errors import FstoreError, InputError, NotFoundError, StaleError, StorageError
from featurestore.serving.server import limits, messages
from featurestore.serving.server.batching import Batcher
from featurestore.serving.server.catalog import Catalog
from featurestore.serving.server.guard import Guard, Metrics, refused
from featurestore.serving.server.messages import Refusal
from featurestore.serving.server.routes import Routes
from featurestore.version import __version__

SCHEMA = "/openapi.json"
# By path: the method of `Routes`, the request's body and the reply's. A route with no body takes GET.
ROUTES: dict[str, tuple[str, type | None, type | None]] = {
    "/predict": ("predict", messages.PredictRequest, messages.PredictReply),
    "/v1/embeddings": ("embeddings", messages.EmbeddingsRequest, messages.EmbeddingsReply),
    "/search": ("search", messages.SearchRequest, messages.SearchReply),
    "/vectors": ("vectors", None, messages.VectorsReply),
    "/v1/models": ("models", None, messages.ModelsReply),
    "/health": ("health", None, messages.Health),
    "/metrics": ("metrics", None, None),
}
STATUSES = {
    NotFoundError: (404, "not_found"),
    InputError: (400, "invalid_request"),
    StaleError: (409, "stale"),
    StorageError: (503, "storage"),
}


def make_app(catalog: Catalog, batcher: Batcher, metrics: Metrics, host: str, token: str | None) -> ASGIApp:
    # FastAPI's own pages would load scripts from another site.
    app = FastAPI(title="fstore", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    routes = Routes(catalog, batcher, metrics)
    for path, (name, request, _) in ROUTES.items():
        app.add_api_route(path, getattr(routes, name), methods=["POST" if request else "GET"], operation_id=name)
    for kind in (Refusal, FstoreError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explained)
    _describe_bodies(app.openapi(), token is not None)
    return Guard(app, host, token, metrics, {*ROUTES, SCHEMA})


async def _explained(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return refused(error)
    if isinstance(error, HTTPException):
        return refused(Refusal(error.status_code, f"{error.detail}. See {SCHEMA}."))
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return refused(Refusal(400, f"{first['loc'][-1]}: {first['msg']}. See {SCHEMA}."))
    for kind, (status, code) in STATUSES.items():
        if isinstance(error, kind):
            return refused(Refusal(status, str(error), code))
    message = str(error) if isinstance(error, FstoreError) else "The server failed. Its log says why."
    return refused(Refusal(500, message, "failed"))


def _describe_bodies(schema: dict[str, Any], has_token: bool) -> None:
    """Add the bodies to FastAPI's schema. It doesn't know them, since msgspec parses them in a fraction of the time."""
    kinds = [messages.ErrorReply, *(kind for _, *bodies in ROUTES.values() for kind in bodies if kind)]
    references, components = msgspec.json.schema_components(
        kinds, schema_hook=lambda _: {"title": "Row"}, ref_template="#/components/schemas/{name}"
    )
    components["PredictRequest"]["properties"]["rows"] |= {"items": {"type": "object"}, "maxItems": limits.ROWS}
    texts = {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": limits.ROWS}
    components["EmbeddingsRequest"]["properties"]["input"] = {"anyOf": [{"type": "string"}, texts]}
    content = {kind: {"application/json": {"schema": each}} for kind, each in zip(kinds, references, strict=True)}
    schema["components"] = {"schemas": components}
    for path, (_, request, reply) in ROUTES.items():
        [operation] = schema["paths"][path].values()
        operation["responses"] = {
            "200": {"description": "The reply.", "content": content[reply] if reply else {"text/plain": {}}},
            "default": {"description": "An error.", "content": content[messages.ErrorReply]},
        }
        if request:
            operation["requestBody"] = {"required": True, "content": content[request]}
    if has_token:
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
