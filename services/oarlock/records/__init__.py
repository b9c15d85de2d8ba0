"""A run folder's layout, and the records in it that several commands read."""
