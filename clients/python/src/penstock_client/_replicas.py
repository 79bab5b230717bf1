"""What a client knows of its replicas: a circuit breaker for each, and one retry budget."""

import itertools
import math
import random
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ._attempts import Attempt, Kind, Outcome, Plan
from ._settings import RetryBudget
from ._warnings import Warnings, log

FAILURES_TO_OPEN = 3
# An open breaker lets one attempt through in each such span.
REST = 1.0


@dataclass
class Breaker:
    failures: int = 0
    rests_until: float = -math.inf


class Replicas:
    def __init__(self, addresses: str | Sequence[str], budget: RetryBudget) -> None:
        addresses = [addresses] if isinstance(addresses, str) else addresses
        if not addresses or not all(
            own.rpartition(":")[2].isdigit() and "/" not in own for own in addresses
        ):
            raise ValueError(f"a client needs addresses as HOST:PORT, not {addresses!r}")
        self.warnings = Warnings()
        self.addresses = list(addresses)
        self._breakers = [Breaker() for _ in addresses]
        self._turns = itertools.count(random.randrange(len(addresses)))
        self._budget = budget
        self._retries = budget.burst
        self._counted_at = time.monotonic()
        self._lock = threading.Lock()

    def next_turn(self) -> int:
        return next(self._turns)

    def choose(self, start: int) -> int | None:
        """The first from this position on whose breaker lets an attempt through."""
        count, now = len(self._breakers), time.monotonic()
        with self._lock:
            for at in range(start, start + count):
                breaker = self._breakers[at % count]
                if breaker.rests_until <= now:
                    if breaker.failures >= FAILURES_TO_OPEN:
                        breaker.rests_until = now + REST
                    return at % count
        return None

    def are_all_away(self) -> bool:
        return all(breaker.failures >= FAILURES_TO_OPEN for breaker in self._breakers)

    def send(self, attempt: Attempt) -> Plan[Outcome]:
        """Makes one attempt, and tells the replica's breaker how it went."""
        outcome: Outcome = yield attempt
        if isinstance(outcome, bytes) or outcome.kind is Kind.REFUSED:
            self._has_answered(attempt.replica)
        elif outcome.kind is Kind.STORE_FAILED:
            # An open breaker would switch off the limits that the replica still enforces.
            self._has_answered(attempt.replica)
            self.warnings.give(f"Penstock's store has failed: {outcome.cause}")
        elif not outcome.was_cut_short:
            self._has_failed(attempt.replica, outcome.cause)
        return outcome

    def _has_answered(self, at: int) -> None:
        with self._lock:
            was_failing = self._breakers[at].failures > 0
            self._breakers[at] = Breaker()
        if was_failing:
            log.info("Penstock at %s is back", self.addresses[at])

    def _has_failed(self, at: int, cause: str) -> None:
        with self._lock:
            breaker = self._breakers[at]
            breaker.failures = failures = breaker.failures + 1
            if failures >= FAILURES_TO_OPEN:
                breaker.rests_until = time.monotonic() + REST
        if failures == 1:
            log.warning("Penstock at %s gives no answer: %s", self.addresses[at], cause)

    def count_call(self) -> None:
        self._add_retries(self._budget.per_call)

    def take_retry(self) -> bool:
        """False if none is left."""
        return self._add_retries(-1)

    def _add_retries(self, retries: float) -> bool:
        with self._lock:
            now = time.monotonic()
            earned = (now - self._counted_at) * self._budget.per_second
            left = min(self._retries + earned, self._budget.burst) + retries
            if left >= 0:
                self._retries, self._counted_at = left, now
            return left >= 0
