"""Whole-number arithmetic for planning launches."""


def ceil_div(n: int, by: int) -> int:
    return -(-n // by)


def round_up(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def even_share(total: int, most: int) -> int:
    """The size of the fewest nearly equal parts of `total` that hold at most `most`, or else 1."""
    return ceil_div(total, ceil_div(total, max(most, 1)))


def divisor(n: int) -> tuple[int, int, int]:
    """A kernel's `Divisor`: the number, and the multiplier and the shift that divide by it."""
    shift = 31 + (n - 1).bit_length()
    return n, ceil_div(1 << shift, n), shift
