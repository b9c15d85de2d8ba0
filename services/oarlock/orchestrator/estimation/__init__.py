"""From rewards to advantages: the estimator, and the adaptive weight of a KL term in the reward."""
