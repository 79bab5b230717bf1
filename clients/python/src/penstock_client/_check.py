"""What a client knows of one call, from its first attempt until it is settled."""

import secrets
import time
from typing import Literal, TypeAlias

from . import limiter_pb2 as wire
from ._attempts import Attempt, Kind, Outcome
from ._call import Usage

SettleState: TypeAlias = Literal["settled", "already_settled", "unknown"]

# The server remembers a request id for at least this long. A later repeat could be charged again.
REQUEST_ID_LIFE = 600.0


class Check:
    def __init__(self, request: wire.CheckRequest, *, needs_id: bool = False) -> None:
        self.has_callers_id = bool(request.request_id)
        self.request = request
        if needs_id and not self.has_callers_id:
            self.request = wire.CheckRequest(request_id=secrets.token_urlsafe(16))
            self.request.MergeFrom(request)
        self.attempts = 0
        self.replica = 0
        """The one that was asked last."""
        self.admission = wire.CheckResponse()
        """Empty until Penstock is known to have admitted the call."""
        self.state: SettleState | None = None
        self.is_settling = False
        """A settle may have closed the reservation, so a renewal that fails is no surprise."""
        self.error: Exception | None = None
        self._lost_at: float | None = None

    @property
    def is_in_doubt(self) -> bool:
        """An attempt may have been charged, and repeating it would tell."""
        return self._lost_at is not None

    @property
    def is_too_old_to_repeat(self) -> bool:
        return self._lost_at is not None and time.monotonic() >= self._lost_at + REQUEST_ID_LIFE

    @property
    def may_be_open(self) -> bool:
        return self.state is None and (self.is_in_doubt or bool(self.admission.reservation))

    def attempt(self, replica: int) -> Attempt:
        self.replica = replica
        self.attempts += 1
        return Attempt(replica, "Check", self.request)

    def note(self, outcome: Outcome) -> None:
        if isinstance(outcome, bytes):
            self.note_answer(wire.CheckResponse.FromString(outcome))
        elif (
            outcome.kind is Kind.IN_DOUBT and self.request.request_id and not self.admission.allowed
        ):
            self._lost_at = self._lost_at or time.monotonic()

    def note_answer(self, answer: wire.CheckResponse) -> None:
        if answer.allowed:
            self.admission = answer
        # A denial that was made without the store says nothing of an earlier attempt.
        if answer.allowed or not answer.degraded:
            self._lost_at = None

    def nothing_used(self) -> Usage:
        """Settling with it gives the whole estimate back."""
        return Usage(cost=0, amounts=dict.fromkeys(self.request.amounts, 0))
