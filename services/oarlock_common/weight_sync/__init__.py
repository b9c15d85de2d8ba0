"""The encoding, transport and checks of a weight sync, which the learner and the replicas share."""
