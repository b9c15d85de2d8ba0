"""The engines that a rank can run: one that trains the policy, and one for a standalone critic or reference model."""
