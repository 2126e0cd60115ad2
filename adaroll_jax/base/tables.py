"""Tables in plain text."""


def aligned(rows: list[list[str]]) -> list[str]:
    """A line for each row, with the columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
