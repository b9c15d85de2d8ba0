"""A job's memory from its model's config, and the settings under which it fits its devices. Sizes are in bytes."""

RUN_ANYWAY = "OARLOCK_RUN_ANYWAY"  # With this variable set, no job is refused for its estimated memory.
