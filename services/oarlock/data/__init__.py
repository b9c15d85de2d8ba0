"""Reads datasets and turns their rows into tokens."""
