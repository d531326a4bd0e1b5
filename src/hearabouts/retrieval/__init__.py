"""The stored windows of an archive, and what is computed from them: embeddings, searches and suggestions."""
