"""Whole-number arithmetic for planning tiles."""


def ceil_div(n: int, by: int) -> int:
    return -(-n // by)


def round_up(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit


def equal_part(length: int, parts: int, unit: int) -> int:
    """The length of each of so many equal parts, in whole units."""
    return round_up(ceil_div(length, parts), unit)
