"""When the frames of each sequence are on screen."""

from abc import ABC, abstractmethod

import numpy as np

from paimon_video.arrays import Int64s, Seconds
from paimon_video.rates import USUAL_FPS

SLACK = 1e-6  # Seconds. A time that floats have rounded down still meets its frame.
_LAST_STEPS = 3


class Clock(ABC):
    """Times are seconds since the episode's first frame. Frames count from a sequence's first."""

    @abstractmethod
    def counts(self, sequences: Int64s) -> Int64s:
        """Return how many frames each sequence has."""

    @abstractmethod
    def at(self, sequences: Int64s, frames: Int64s) -> Seconds:
        """Return when `[sequences, K]` frames appear."""

    @abstractmethod
    def on_screen(self, sequences: Int64s, seconds: Seconds) -> Int64s:
        """Return the last frame that has appeared at `[sequences, K]` times, or else the first."""

    def bounds(self, sequences: Int64s) -> Seconds:
        """Return `[sequences, 2]`: the first frame's time, and when the last frame is over.

        Nothing says how long that stays, so it gets the median time of the few before it.
        """
        counts = self.counts(sequences)[:, None]
        frames = np.maximum(counts - 1 - np.arange(_LAST_STEPS + 1), 0)
        times = self.at(sequences, np.c_[frames, np.zeros(len(frames), np.int64)])
        steps = times[:, :_LAST_STEPS] - times[:, 1:-1]
        step = np.where(counts[:, 0] > _LAST_STEPS, np.median(steps, axis=1), steps[:, 0])
        return np.stack([times[:, -1], times[:, 0] + np.where(step > 0, step, 1 / USUAL_FPS)], 1)
