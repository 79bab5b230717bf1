"""When to send, wait and give up, once for both clients.

A plan is a generator. It yields an attempt and is sent its outcome, or it yields seconds to sleep.
"""

import math
import random
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from . import limiter_pb2 as wire
from ._call import Usage
from ._decision import Decision, Refused, Unsettled, decision_of, seconds
from ._replicas import Replicas
from ._settings import RetryBudget
from ._warnings import Warnings, log

WhenAway: TypeAlias = Literal["open", "closed"]

SHORTEST_WAIT = 0.05
LONGEST_JITTER = 2.0
SETTLE_ATTEMPTS = 5
# So that two renewals in a row may fail.
RENEWALS_PER_HOLD = 4
# For a server that does not say.
USUAL_HOLD = 4.0
NO_RESERVATION = "usage was given for a call with no reservation, so it is not charged: Penstock was away, the estimate was 0, or no limit has `hold`"
STORE_FAILED = "penstock-store-failed"
# gRPC has no code for a call that never left. One that it words otherwise counts as in doubt.
NOT_SENT = ("failed to connect to all addresses", "DNS resolution failed", "errors resolving")


@dataclass(frozen=True)
class Attempt:
    replica: int
    method: str
    message: Message

    @property
    def path(self) -> str:
        return f"/penstock.v1.Limiter/{self.method}"


@dataclass(frozen=True)
class Failure:
    cause: str
    may_have_run: bool


T = TypeVar("T")
M = TypeVar("M", bound=Message)
Plan: TypeAlias = Generator[Attempt | float, Any, T]


def jitter(scale: float, earlier_waits: int) -> float:
    """A random time, up to one that starts at `scale` and doubles with each earlier wait."""
    longest = max(scale, SHORTEST_WAIT) * (1 << min(earlier_waits, 8))
    return random.random() * min(longest, LONGEST_JITTER)


def backoff(earlier_waits: int) -> float:
    return SHORTEST_WAIT + jitter(2 * SHORTEST_WAIT, earlier_waits)


def renewal_interval(decision: Decision) -> float:
    return (seconds(decision._answer.hold) or USUAL_HOLD) / RENEWALS_PER_HOLD


class Plans:
    def __init__(
        self,
        addresses: str | Sequence[str],
        when_away: WhenAway,
        timeout: float,
        budget: RetryBudget,
    ) -> None:
        addresses = [addresses] if isinstance(addresses, str) else addresses
        if not addresses or not all(
            own.rpartition(":")[2].isdigit() and "/" not in own for own in addresses
        ):
            raise ValueError(f"a client needs addresses as HOST:PORT, not {addresses!r}")
        if when_away not in ("open", "closed"):
            raise ValueError(f'when_away must be "open" or "closed", not {when_away!r}')
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be some seconds above 0, not {timeout!r}")
        self.replicas = Replicas(addresses, budget)
        self._when_away = when_away
        self._warnings = Warnings()

    def acquire(self, request: wire.CheckRequest, patience: float) -> Plan[Decision]:
        deadline, attempts, waits = time.monotonic() + patience, 0, 0
        self.replicas.count_call()
        while True:
            decision, may_have_run = yield from self._ask(request, attempts)
            attempts = decision.attempts
            if decision.retry_after is not None:
                # A crowd that is spread much wider than this would leave the budget idle.
                until_full = max(
                    (own.reset_after for own in decision.limits if not own.allowed), default=0
                )
                least, spread = decision.retry_after, jitter(2 * until_full, waits)
            elif decision.allowed or may_have_run or self.replicas.are_all_away():
                return decision
            else:
                least, spread = backoff(waits), 0
            # With no retries left it waits on, and sends nothing.
            while True:
                left = deadline - time.monotonic()
                if left <= least:
                    return decision
                yield least + min(spread, (left - least) * random.random())
                waits += 1
                if self.replicas.take_retry():
                    break
                least, spread = backoff(waits), 0

    def _ask(self, request: wire.CheckRequest, attempts: int) -> Plan[tuple[Decision, bool]]:
        """Goes on to another replica only while the check has surely not been sent."""
        start, may_have_run = self.replicas.next_turn(), False
        for tried in range(len(self.replicas.addresses)):
            at = self.replicas.choose(start)
            if at is None or may_have_run or (tried > 0 and not self.replicas.take_retry()):
                break
            attempts += 1
            outcome = yield from self._send(Attempt(at, "Check", request), wire.CheckResponse)
            if not isinstance(outcome, Failure):
                self._warn_of_unmatched(request, outcome)
                return decision_of(outcome, at, attempts), True
            start, may_have_run = at + 1, outcome.may_have_run
        return Decision(self._when_away == "open", attempts, away=True), may_have_run

    def renew(self, decision: Decision) -> Plan[None]:
        """Begins with the replica that made it, the only one to know it if the store was away."""
        request = wire.RenewRequest(reservation=decision._answer.reservation)
        start = decision._replica
        for tried in range(min(2, len(self.replicas.addresses))):
            at = self.replicas.choose(start)
            if at is None or (tried > 0 and not self.replicas.take_retry()):
                return
            outcome = yield from self._send(Attempt(at, "Renew", request), wire.RenewResponse)
            if not isinstance(outcome, Failure):
                return
            start = at + 1

    def settle(self, decision: Decision, usage: Usage) -> Plan[bool]:
        """A reservation is settled once at most, so asking again is safe."""
        if not decision._answer.reservation:
            if usage.cost is not None or usage.amounts:
                self._warnings.give(NO_RESERVATION)
            return False
        request = usage._request(decision._answer.reservation)
        start, cause = decision._replica, ""
        for attempt in range(SETTLE_ATTEMPTS):
            if attempt > 0:
                yield backoff(attempt)
                if not self.replicas.take_retry():
                    continue
            # Whatever the breakers say: a charge is worth an attempt.
            chosen = self.replicas.choose(start)
            at = start % len(self.replicas.addresses) if chosen is None else chosen
            outcome = yield from self._send(Attempt(at, "Settle", request), wire.SettleResponse)
            if not isinstance(outcome, Failure):
                return outcome.settled
            start, cause = at + 1, outcome.cause
        raise Unsettled(cause)

    def close_reservation(self, decision: Decision, usage: Usage) -> Plan[None]:
        """Only logs what goes wrong, so that it hides neither the work's result nor its exception."""
        try:
            if not (yield from self.settle(decision, usage)) and decision._answer.reservation:
                log.warning("a reservation was no longer open, so its usage may not be charged")
        except Unsettled as error:
            log.warning("a settle was not confirmed, so %s may not be charged: %s", usage, error)

    def _send(self, attempt: Attempt, answer: type[M]) -> Plan[M | Failure]:
        outcome = yield attempt
        if isinstance(outcome, bytes):
            self.replicas.has_answered(attempt.replica)
            return answer.FromString(outcome)
        code, cause = outcome.code(), outcome.details() or ""
        if code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED):
            raise Refused(cause)
        if any(key == STORE_FAILED for key, _ in outcome.trailing_metadata() or ()):
            # An open breaker would switch off the limits that the replica still enforces.
            self.replicas.has_answered(attempt.replica)
            self._warnings.give(f"Penstock's store has failed: {cause}")
            return Failure(cause, may_have_run=True)
        self.replicas.has_failed(attempt.replica, cause)
        return Failure(cause, code != grpc.StatusCode.UNAVAILABLE or not cause.startswith(NOT_SENT))

    def _warn_of_unmatched(self, request: wire.CheckRequest, answer: wire.CheckResponse) -> None:
        for position in answer.unmatched:
            # Values may be secrets.
            keys = [entry.key for entry in request.descriptors[position].entries]
            self._warnings.give(
                f"the keys {keys!r} match no rule of the domain {request.domain!r}, so nothing limits them: `penstock explain` says why"
            )
