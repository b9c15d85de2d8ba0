"""Version 1 of the contracts. Fields and calls may be added; none is removed or renumbered."""
