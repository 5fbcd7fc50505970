"""What a loader has done, and what that cost."""

import time
from collections import Counter

from paimon_video.decode.engine import Engine
from paimon_video.reader.columns import DecodedColumns


class Stats:
    """Owns the loader's engine, so that other readers of the dataset do not count."""

    def __init__(self, decoded: DecodedColumns, decoder_memory: int) -> None:
        self.engine = Engine(decoded.videos.get(), decoder_memory)
        self._files = decoded.index.files.get()
        self._reset()

    def _reset(self) -> None:
        self._before = self._totals()
        self._seconds = self._waited = 0.0
        self._counted_until = time.perf_counter()

    def _totals(self) -> Counter[str]:
        files = Counter(requests=self._files.requests, bytes=self._files.bytes_read)
        return self.engine.totals() + files

    def resume(self, now: float) -> None:
        """Leave out the time between two passes."""
        self._counted_until = now

    def count_batch(self, samples: int, asked_at: float) -> None:
        now = time.perf_counter()
        self._seconds += now - self._counted_until
        self._waited += now - asked_at
        self._counted_until = now
        self.engine.count(samples=samples, batches=1)

    def report(self, reset: bool) -> dict[str, float]:
        counts, pool = self._totals() - self._before, self.engine.pool
        report = {
            "samples": counts["samples"],
            "batches": counts["batches"],
            "samples_per_second": counts["samples"] / self._seconds if self._seconds else 0.0,
            "seconds": self._seconds,
            "wait_seconds": self._waited,
            "frames_delivered": counts["frames_delivered"],
            "frames_decoded": counts["frames_decoded"],
            "decoded_per_delivered": counts["frames_decoded"] / max(counts["frames_delivered"], 1),
            "bytes_read": counts["bytes"],
            "read_requests": counts["requests"],
            "cache_hits": counts["cache_hits"],
            "cache_misses": counts["cache_misses"],
            "decoders_open": len(pool.alive),
        }
        if reset:
            self._reset()
        return report
