"""The built-in RL algorithms: each advantage estimator and policy loss, with its defaults and what it needs."""
