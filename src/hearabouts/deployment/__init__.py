"""Models for use without hearabouts. Exporting needs onnx, but not torch."""
