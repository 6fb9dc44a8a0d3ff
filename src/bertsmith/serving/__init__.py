"""The HTTP server, with the routes, bodies and errors of Text Embeddings Inference (TEI). It needs no torch."""
