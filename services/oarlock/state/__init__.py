"""What a run stores (the ledger and the batch log), and the rules for resuming from it."""
