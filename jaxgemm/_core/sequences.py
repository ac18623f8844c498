"""What code which juggles flat lists of arrays keeps needing."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def replaced(items: Sequence[T], indices: Iterable[int], values: Iterable[T]) -> list[T]:
    new = dict(zip(indices, values, strict=True))
    return [new.get(i, item) for i, item in enumerate(items)]


def grouped(items: Sequence[T], counts: Sequence[int]) -> list[list[T]]:
    assert len(items) == sum(counts)
    rest = iter(items)
    return [list(itertools.islice(rest, count)) for count in counts]


def evenly(items: Sequence[T], parts: int) -> list[list[T]]:
    return grouped(items, [len(items) // parts] * parts)
