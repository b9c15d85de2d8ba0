"""A training step: its losses, its updates, and the DeepSpeed optimizer."""
