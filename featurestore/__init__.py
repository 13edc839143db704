"""Embed once, probe forever: a versioned store of text and image embeddings."""

import os

import lazy_loader

# ONNX Runtime reports its use to its makers unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The API is listed in __init__.pyi and imported on first use, so that reading vectors never loads torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
