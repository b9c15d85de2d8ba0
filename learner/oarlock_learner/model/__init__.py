"""Loads, runs and exports a transformers model."""
