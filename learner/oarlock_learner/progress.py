"""Counts a rank's finished pieces of work, which tells a long step from a hung one."""

count = 0


def advance() -> None:
    """Notes that a pass, an update or the move of one tensor has ended."""
    global count
    count += 1
