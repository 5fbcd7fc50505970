"""Share work out, over this machine's cores or over a Ray cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from paimon_video.errors import InstallError, PaimonVideoError, StorageError
from paimon_video.runtime.parallel import in_threads
from paimon_video.runtime.progress import with_progress

T = TypeVar("T")

_LEAST_SHARES = 32  # Enough to even the load out, and few enough to keep files large.
_MOST_BYTES_A_SHARE = 1 << 30


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise InstallError('This needs Ray. In a clone, run: pip install ".[ray]"') from error
    return ray


@dataclass(frozen=True)
class Spread:
    on_ray: bool
    progress: bool

    def __post_init__(self) -> None:
        if self.on_ray:
            import_ray()

    def __call__(
        self, work: Callable[[Any], T], items: Sequence[Any], label: str, threads: int | None = None
    ) -> list[T]:
        """Return the result for each item. Ray does an item again if its worker dies."""
        if not self.on_ray:
            return in_threads(work, items, threads, self.progress and label)
        ray = import_ray()
        shared, task = ray.put(work), ray.remote(_call).options(scheduling_strategy="SPREAD")
        pending = [task.remote(shared, item) for item in items]
        try:
            bar = with_progress(pending, self.progress and label)
            return [_unwrapped(ray.get(result)) for result in bar]
        except BaseException as error:
            for result in pending:
                ray.cancel(result)
            ray.wait(pending, num_returns=len(pending), timeout=60)  # Before the caller cleans up.
            if isinstance(error, ray.exceptions.RayError):
                raise StorageError(
                    f"{label} failed on Ray, so nothing was written: {error}"
                ) from error
            raise


def _call(work: Callable[[Any], Any], item: Any) -> tuple[bool, Any]:
    """Hand our errors back as they are; Ray would bury them in a traceback."""
    try:
        return True, work(item)
    except PaimonVideoError as error:
        return False, error


def _unwrapped(outcome: tuple[bool, Any]) -> Any:
    has_succeeded, value = outcome
    if not has_succeeded:
        raise value
    return value


def shares(sizes: Sequence[int], most: int, tied: Sequence[bool] = ()) -> list[range]:
    """Cut items into runs of at most about `most` in size. A `tied` item stays with the last."""
    goal = min(most, sum(sizes) / _LEAST_SHARES)
    starts, size = [0], 0
    for number, own in enumerate(sizes):
        if size >= goal and number and not (tied and tied[number]):
            starts.append(number)
            size = 0
        size += own
    return list(map(range, starts, [*starts[1:], len(sizes)]))


def video_shares(files: Sequence[Sequence[Any]]) -> list[range]:
    """Cut episodes into shares by their video files, which are stored once only within a share."""
    sizes, tied, before, since_cut = [], [], set[str](), 0
    for own in files:
        new = {file.path: file.size for file in own if file.path not in before}
        # LeRobot's cameras change files at different episodes, so some video must be stored twice.
        is_free = len(new) == len({file.path for file in own})
        tied.append(not (is_free or (new and since_cut > 8 * _MOST_BYTES_A_SHARE)))
        sizes.append(sum(new.values()))
        before, since_cut = {file.path for file in own}, sizes[-1] + (since_cut if tied[-1] else 0)
    return shares([size or 1 for size in sizes], _MOST_BYTES_A_SHARE, tied)
