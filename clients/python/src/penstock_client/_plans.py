"""The plans for checking a call and keeping its reservation open."""

import math
import random
import time
from typing import Literal, TypeAlias

from . import limiter_pb2 as wire
from ._attempts import Attempt, Failure, Kind, Plan, backoff, jitter
from ._check import Check
from ._decision import Decision, Refused, decision_of, seconds
from ._replicas import Replicas

WhenAway: TypeAlias = Literal["open", "closed"]

# A check with a request id may lose this many replies, even if its caller does not wait for a turn.
ATTEMPTS_IN_DOUBT = 3
# So that two renewals in a row may fail.
RENEWALS_PER_HOLD = 4
# For a server that does not say.
USUAL_HOLD = 4.0
NOT_RENEWED = "a replica did not renew an open reservation, so its slots may have been freed"


class Plans:
    def __init__(self, replicas: Replicas, when_away: WhenAway) -> None:
        if when_away not in ("open", "closed"):
            raise ValueError(f'when_away must be "open" or "closed", not {when_away!r}')
        self._replicas = replicas
        self._is_open = when_away == "open"

    def acquire(self, check: Check, patience: float) -> Plan[Decision]:
        deadline, waits = time.monotonic() + patience, 0
        self._replicas.count_call()
        while True:
            answer = yield from self._ask(check)
            if isinstance(answer, Kind):
                decision = Decision(self._is_open, check.attempts, away=True, _check=check)
            else:
                decision = decision_of(answer, check)
            if decision.retry_after is not None:
                # A crowd that is spread much wider than this would leave the budget idle.
                until_full = max(
                    (own.reset_after for own in decision.limits if not own.allowed), default=0
                )
                least, spread = decision.retry_after, jitter(2 * until_full, waits)
            elif isinstance(answer, Kind) and self._is_worth_asking_again(check, answer):
                least, spread = backoff(waits), 0
            else:
                return decision
            # With no retries left it waits on, and sends nothing.
            while True:
                left = deadline - time.monotonic()
                if left <= least:
                    return decision
                yield least + min(spread, (left - least) * random.random())
                waits += 1
                if self._replicas.take_retry():
                    break
                least, spread = backoff(waits), 0

    def _is_worth_asking_again(self, check: Check, failure: Kind) -> bool:
        if check.is_in_doubt:
            return not check.is_too_old_to_repeat
        return failure is Kind.NOT_SENT and not self._is_open and not self._replicas.are_all_away()

    def _ask(self, check: Check) -> Plan[wire.CheckResponse | Kind]:
        """Goes from one replica to the next, for as long as that cannot charge the call twice."""
        left = {
            Kind.NOT_SENT: len(self._replicas.addresses),
            Kind.IN_DOUBT: ATTEMPTS_IN_DOUBT if check.request.request_id else 1,
            Kind.STORE_FAILED: 1,
        }
        start, failure, is_retry = self._replicas.next_turn(), Kind.NOT_SENT, False
        while left[failure] > 0:
            at = self._replicas.choose(start)
            if at is None or (is_retry and not self._replicas.take_retry()):
                break
            outcome = yield from self._replicas.send(check.attempt(at))
            if isinstance(outcome, bytes):
                answer = wire.CheckResponse.FromString(outcome)
                check.note_answer(answer)
                self._warn_of_unmatched(check.request, answer)
                return answer
            if outcome.kind is Kind.REFUSED:
                raise Refused(outcome.cause)
            check.note(outcome)
            start, failure, is_retry = at + 1, outcome.kind, True
            left[failure] -= 1
        return failure

    def keep_open(self, check: Check) -> Plan[None]:
        """Runs beside the work. If the check's reply was lost, it first finds the reservation."""
        waits = 0
        while check.is_in_doubt and not check.is_too_old_to_repeat:
            yield backoff(waits)
            waits += 1
            if (at := self._replicas.choose(check.replica + 1)) is not None:
                check.note((yield from self._replicas.send(check.attempt(at))))
        if check.admission.reservation:
            yield from self._keep_renewing(check)

    def _keep_renewing(self, check: Check) -> Plan[None]:
        """A renewal is cut short when the next one is due, so that a silent replica cannot use up
        the hold. The next then has its whole timeout, in case every replica is slow.
        """
        request = wire.RenewRequest(reservation=check.admission.reservation)
        interval = (seconds(check.admission.hold) or USUAL_HOLD) / RENEWALS_PER_HOLD
        start, started, was_cut_short, has_warned = check.replica, time.monotonic(), False, False
        while True:
            yield max(0, started + interval - time.monotonic())
            if check.state is not None:
                return
            started = time.monotonic()
            if (at := self._replicas.choose(start)) is None:
                continue
            attempt = Attempt(at, "Renew", request, math.inf if was_cut_short else interval)
            outcome = yield from self._replicas.send(attempt)
            was_cut_short = isinstance(outcome, Failure) and outcome.was_cut_short
            is_answered = isinstance(outcome, bytes)
            is_renewed = (
                isinstance(outcome, bytes) and wire.RenewResponse.FromString(outcome).renewed
            )
            start = at if is_renewed else at + 1
            if is_answered and not (is_renewed or has_warned or check.is_settling):
                has_warned = True
                self._replicas.warnings.give(NOT_RENEWED)

    def _warn_of_unmatched(self, request: wire.CheckRequest, answer: wire.CheckResponse) -> None:
        for position in answer.unmatched:
            # Values may be secrets.
            keys = [entry.key for entry in request.descriptors[position].entries]
            self._replicas.warnings.give(
                f"the keys {keys!r} match no rule of the domain {request.domain!r}, so nothing limits them: `penstock explain` says why"
            )
