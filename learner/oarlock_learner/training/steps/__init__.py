"""One step on one rank, for each kind of training."""
