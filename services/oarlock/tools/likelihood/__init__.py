"""`oarlock likelihood`: the log-likelihood of each line of a file, and n-best rescoring with it."""
