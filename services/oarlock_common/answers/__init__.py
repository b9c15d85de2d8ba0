"""Final answers: finding one in a completion, and reading a dataset's reference answers."""
