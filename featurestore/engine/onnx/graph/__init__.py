"""Making a graph: tracing, fusing, quantizing and pooling."""
