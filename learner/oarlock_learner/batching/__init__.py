"""Packs a step's sequences into micro-batches."""
