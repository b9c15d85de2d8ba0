"""Dataset loading and tokenization: reads files and Hub datasets, and turns their rows into token sequences."""
