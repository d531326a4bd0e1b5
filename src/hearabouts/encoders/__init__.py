"""Public pretrained networks from mel energies to embeddings, as ONNX graphs. Nothing here imports torch."""
