def table(rows: list[list[str]]) -> str:
    """Plain aligned columns, which survive a pipe."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
