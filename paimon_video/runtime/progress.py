"""Progress bars."""

from collections.abc import Iterable, Iterator
from typing import Literal, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def with_progress(
    items: Iterable[T], label: str | Literal[False], total: int | None = None
) -> Iterator[T]:
    """Show a bar while `items` are taken, if there is a `label`."""
    # Even a disabled bar would start tqdm's monitor thread.
    yield from tqdm(items, label, total, leave=False) if label else items
