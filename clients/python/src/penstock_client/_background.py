"""Threads that finish the plans for which no caller waits."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable

from ._attempts import Plan
from ._warnings import log

MOST_THREADS = 8


class Background:
    """Its threads last only while there is work, and the interpreter waits for them at exit.

    `advance` runs a plan up to its next sleep and gives the seconds, or None if the plan has ended.
    """

    def __init__(self, advance: Callable[[Plan[None]], float | None]) -> None:
        self._advance = advance
        self._sleeping: list[tuple[float, int, Plan[None]]] = []
        self._order = itertools.count()
        self._threads = 0
        self._changed = threading.Condition()

    def add(self, plan: Plan[None], sleep: float) -> None:
        with self._changed:
            self._put(plan, sleep)
            if self._threads < MOST_THREADS:
                threading.Thread(target=self._work, name="penstock-settle", daemon=False).start()
                self._threads += 1

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._threads == 0)

    def _put(self, plan: Plan[None], sleep: float) -> None:
        with self._changed:
            heapq.heappush(self._sleeping, (time.monotonic() + sleep, next(self._order), plan))
            self._changed.notify_all()

    def _take(self) -> Plan[None] | None:
        """Waits for the next plan that is due. None means that this thread must end."""
        with self._changed:
            while self._sleeping:
                left = self._sleeping[0][0] - time.monotonic()
                if left <= 0:
                    return heapq.heappop(self._sleeping)[2]
                self._changed.wait(left)
            self._threads -= 1
            self._changed.notify_all()
            return None

    def _work(self) -> None:
        while plan := self._take():
            try:
                if (sleep := self._advance(plan)) is not None:
                    self._put(plan, sleep)
            except Exception:  # noqa: BLE001 (the other settles must go on)
                log.exception("a settle was given up")
