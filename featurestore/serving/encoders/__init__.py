"""Encoders that stay loaded: on the engine, or as ONNX graphs that need neither torch nor transformers."""
