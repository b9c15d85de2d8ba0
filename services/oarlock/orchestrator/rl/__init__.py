"""Makes an RL step's batch: samples completions, scores them, and computes their advantages."""
