"""How fast a model works through a job, measured on its first batches."""

import threading

FEWEST_BATCHES = 3


class Pace:
    """Times a model's batches. It counts only the time in which the model had a batch."""

    def __init__(self) -> None:
        self._batches = 0
        self._tokens = 0
        self._seconds = 0.0
        self._last_end: float | None = None
        self._lock = threading.Lock()

    def record(self, tokens: int, start: float, end: float) -> None:
        """Count a batch. Batches overlap, so each counts from the end of the one before. The first only warms up."""
        with self._lock:
            if self._last_end is not None:
                self._batches += 1
                self._tokens += tokens
                self._seconds += end - max(start, self._last_end)
            self._last_end = end

    def seconds_for(self, tokens: float) -> float:
        """How long this many more tokens will take, or 0 while too few batches have been timed."""
        if self._batches < FEWEST_BATCHES:
            return 0.0
        return tokens * self._seconds / max(self._tokens, 1)
