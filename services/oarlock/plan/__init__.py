"""A job's memory from its model's config, and the settings under which it fits its devices. Sizes are in bytes."""
