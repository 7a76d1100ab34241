"""Whole-number arithmetic for planning tiles."""


def ceil_div(n: int, by: int) -> int:
    return -(-n // by)


def round_up(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit
