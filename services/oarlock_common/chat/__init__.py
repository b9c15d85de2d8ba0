"""Chat templates: what a model is prompted with and what it writes, found by rendering, for any template."""
