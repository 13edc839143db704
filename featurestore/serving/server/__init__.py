"""The HTTP server. FastAPI, uvicorn and prometheus-client come with the extra `serve`."""
