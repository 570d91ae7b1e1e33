"""Formatting counts and index ranges for error messages."""

from collections.abc import Iterable


def format_count(number: int, noun: str) -> str:
    """Return, for example, `3 blocks` or `1 block`."""
    return f"{number} {noun}{'s' * (number != 1)}"


def format_ranges(noun: str, numbers: Iterable[int]) -> str:
    """Return, for example, `threads 0-31, 64` or `thread 5`."""
    ranges: list[list[int]] = []
    for number in sorted(set(numbers)):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    labels = [str(low) if low == high else f"{low}-{high}" for low, high in ranges]
    plural = len(ranges) > 1 or ranges[0][0] != ranges[0][1]
    return f"{noun}{'s' * plural} {', '.join(labels[:8])}{', ...' * (len(labels) > 8)}"
