"""The time that a search may take."""

import math
import re
import time

from featurestore.errors import InputError

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


class Budget:
    """A number of seconds, counted from now. It is given as one, or as text such as "90s", "10m" or "2h"."""

    def __init__(self, given: float | str | None) -> None:
        found = re.fullmatch(r"([0-9]*\.?[0-9]+) ?([smh]?)", str(given).strip())
        self.seconds = float(found[1]) * _UNITS[found[2]] if found else math.inf
        if given is not None and not (found and self.seconds):
            raise InputError(f"--budget must be a time above 0, such as 90 (seconds), '10m' or '2h', not {given!r}.")
        self._started = time.monotonic()

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.seconds)

    @property
    def left(self) -> float:
        return self.seconds - (time.monotonic() - self._started)

    def deadline(self, share: float) -> float:
        """When, by `time.monotonic`, a share of what is left will have passed."""
        return time.monotonic() + share * self.left
