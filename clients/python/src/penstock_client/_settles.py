"""The plans for settling a reservation, which are repeated until a replica answers."""

import threading
import time
from typing import cast

from . import limiter_pb2 as wire
from ._attempts import Attempt, Kind, Outcome, Plan, backoff
from ._call import Usage
from ._check import Check, SettleState
from ._decision import Refused, Unsettled
from ._replicas import Replicas
from ._settings import check_seconds
from ._warnings import log

# While this many are under way, a further settle is not repeated.
MOST_SETTLES = 10_000
NO_RESERVATION = "usage was given for a call with no reservation, so it is not charged: Penstock was away, the estimate was 0, or no limit has `hold`"


class Settles:
    def __init__(self, replicas: Replicas, timeout: float) -> None:
        check_seconds("settle_timeout", timeout)
        self._replicas = replicas
        self._timeout = timeout
        self._room = threading.Semaphore(MOST_SETTLES)

    def settle(self, check: Check, usage: Usage) -> Plan[bool]:
        """For a caller who waits for the result. A refusal leaves the reservation open."""
        return self._settle(check, usage._request())

    def close(self, check: Check, usage: Usage) -> Plan[None]:
        """For the end of a block. It raises nothing, which would hide the work's own result."""
        # The usage is read now, since the plan may run later.
        return self._close(check, usage._request())

    def give_back(self, check: Check) -> Plan[None]:
        """For a call whose work never began."""
        # Whoever chose the request id may repeat the check, and must then find its reservation open.
        if check.may_be_open and not check.has_callers_id:
            yield from self._close(check, check.nothing_used()._request())

    def _close(self, check: Check, request: wire.SettleRequest) -> Plan[None]:
        if check.state is not None:
            return
        try:
            try:
                is_settled = yield from self._settle(check, request)
            except Refused as refusal:
                # Without its amounts the settle still frees the slots.
                request.ClearField("amounts")
                is_settled = yield from self._settle(check, request)
                check.error = refusal
        except (Refused, Unsettled):
            return
        if not is_settled and check.admission.reservation:
            log.warning(
                "a reservation was %s, so its usage (%s) may not be charged",
                check.state,
                describe(request),
            )

    def _settle(self, check: Check, request: wire.SettleRequest) -> Plan[bool]:
        """Logs each failure, since the caller may have been cancelled."""
        has_room = self._room.acquire(blocking=False)
        check.is_settling = True
        try:
            is_settled = yield from self._repeat(check, request, has_room)
        except (Refused, Unsettled) as error:
            check.error, check.is_settling = error, not isinstance(error, Refused)
            ending = "refused" if isinstance(error, Refused) else "given up"
            log.error("a settle (%s) was %s: %s", describe(request), ending, error)
            raise
        finally:
            if has_room:
                self._room.release()
        check.error = None
        # Work that never began has nothing to charge.
        if not check.admission.reservation and (request.cost or any(request.amounts.values())):
            self._replicas.warnings.give(NO_RESERVATION)
        return is_settled

    def _repeat(self, check: Check, request: wire.SettleRequest, has_room: bool) -> Plan[bool]:
        deadline, waits = time.monotonic() + self._timeout, 0
        start, may_have_run = check.replica, False
        cause = "the reply to its check was lost" if check.is_in_doubt else None
        while check.is_in_doubt or check.admission.reservation:
            if cause is not None:
                if not has_room:
                    raise Unsettled(f"{MOST_SETTLES} other settles are waiting, and {cause}")
                yield max(0, min(backoff(waits), deadline - time.monotonic()))
                if time.monotonic() >= deadline or check.is_too_old_to_repeat:
                    raise Unsettled(cause)
                start, waits = start + 1, waits + 1
            # Neither the breakers nor the retry budget hold a settle back.
            chosen = self._replicas.choose(start)
            start = start % len(self._replicas.addresses) if chosen is None else chosen
            if not check.admission.reservation:
                cause = yield from self._find_reservation(check, start)
                continue
            request.reservation = check.admission.reservation
            outcome = yield from self._replicas.send(Attempt(start, "Settle", request))
            if isinstance(outcome, bytes):
                answer = wire.SettleResponse.FromString(outcome)
                if answer.warning:
                    self._replicas.warnings.give(answer.warning)
                check.state = state = cast(SettleState, answer.state)
                return state == "settled" or (state == "already_settled" and may_have_run)
            if outcome.kind is Kind.REFUSED:
                raise Refused(outcome.cause)
            cause = outcome.cause
            may_have_run |= outcome.kind is not Kind.NOT_SENT
        return False

    def _find_reservation(self, check: Check, at: int) -> Plan[str | None]:
        """Repeats a check whose reply was lost. Gives the cause if it is still in doubt."""
        if not check.is_in_doubt:
            return None
        outcome: Outcome = yield from self._replicas.send(check.attempt(at))
        check.note(outcome)
        if not check.is_in_doubt:
            return None
        return "Penstock's store is away" if isinstance(outcome, bytes) else outcome.cause


def describe(request: wire.SettleRequest) -> str:
    """Leaves out the reservation's id, with which anyone could settle."""
    cost = request.cost if request.HasField("cost") else None
    return f"cost {cost}, amounts {dict(sorted(request.amounts.items()))}"
