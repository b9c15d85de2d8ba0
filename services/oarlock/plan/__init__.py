"""The memory planner: estimates a job's memory from its model's config, and chooses settings that fit its devices.

Sizes are in bytes.
"""

RUN_ANYWAY = "OARLOCK_RUN_ANYWAY"  # With this variable set, no job is refused for its estimated memory.
