"""Oarlock: post-training for language models, as services."""
