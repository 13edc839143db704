"""torch and ONNX Runtime: devices, private calls and process-wide settings."""
