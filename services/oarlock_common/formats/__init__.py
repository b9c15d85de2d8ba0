"""Files that one role writes and another reads."""
