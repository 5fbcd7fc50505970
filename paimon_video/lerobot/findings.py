"""What is wrong with a dataset: what can be mended, and what only `skip_bad` gets past."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterator

from paimon_video.errors import DataError, NotFoundError, PaimonVideoError

_NAMED = 5

logger = logging.getLogger("paimon_video")


class Findings:
    def __init__(self) -> None:
        self.problems: list[tuple[str, PaimonVideoError]] = []
        self._mended: defaultdict[str, list[int]] = defaultdict(list)

    def mend(self, what: str, episode: int | None = None) -> None:
        episodes = self._mended[what]
        if episode is not None:
            episodes.append(episode)

    @contextlib.contextmanager
    def noting_problems(self, origin: str = "") -> Iterator[None]:
        try:
            yield
        except (DataError, NotFoundError) as error:
            self.problems.append((origin, error))

    def warn_of_mending(self) -> None:
        """Give one warning for all of it."""
        parts = [
            f"{what} ({named_episodes(episodes)})" if episodes else what
            for what, episodes in self._mended.items()
        ]
        if parts:
            logger.warning("The rows were taken over the metadata: %s.", "; ".join(parts))


def named_episodes(numbers: list[int]) -> str:
    numbers = sorted(set(numbers))
    named = ", ".join(map(str, numbers[:_NAMED]))
    if len(numbers) > _NAMED:
        return f"episodes {named} and {len(numbers) - _NAMED} more"
    return f"episode {named}" if len(numbers) == 1 else f"episodes {named}"
