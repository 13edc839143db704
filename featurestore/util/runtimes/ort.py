"""ONNX Runtime, without its telemetry. Get the library from here, and only once it is needed."""

import os

# It reports its use to its makers unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

__all__ = ["onnxruntime"]
