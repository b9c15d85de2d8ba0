"""What a rank runs: the policy's training engine, or that of a critic or reference model alone."""
