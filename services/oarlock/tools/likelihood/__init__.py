"""`oarlock likelihood`: how likely a model finds each line, and rescoring of n-best lists by that."""
