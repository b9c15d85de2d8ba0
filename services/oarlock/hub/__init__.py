"""Finds models and datasets, on disk or on a Hub."""
