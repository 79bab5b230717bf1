"""What Penstock answers. Times are in seconds."""

from dataclasses import dataclass, field

from google.protobuf.duration_pb2 import Duration

from . import limiter_pb2 as wire
from ._check import Check, SettleState


@dataclass(frozen=True)
class LimitStatus:
    """One limit, as the call left it."""

    name: str
    allowed: bool
    limit: int
    remaining: int
    reset_after: float
    shortage: str | None
    """If a fair limit denies: "share" or "pool". If the limit is paused: "paused"."""
    used: int = 0
    """What is spent after the call. A settle can take it past `limit`."""
    credit: int = 0
    """The credit that the budget has left, which `remaining` includes."""


@dataclass(frozen=True)
class Decision:
    """True if the call is allowed."""

    allowed: bool
    attempts: int
    retry_after: float | None = None
    """On a denial, until the same call would pass. None if it never would, or Penstock is away."""
    away: bool = False
    """Penstock gave no answer, so this is the one chosen by `when_away`."""
    degraded: bool = False
    """Penstock answered without its store."""
    limits: tuple[LimitStatus, ...] = ()
    _answer: wire.CheckResponse = field(default_factory=wire.CheckResponse, repr=False)
    _check: Check = field(
        default_factory=lambda: Check(wire.CheckRequest()), repr=False, compare=False
    )

    @property
    def reservation_id(self) -> str | None:
        """Whoever knows it can settle, so keep it out of logs. None if there is no reservation."""
        return self._check.admission.reservation or None

    @property
    def settle_state(self) -> SettleState | None:
        """What a replica last answered to a settle of this call, if any has."""
        return self._check.state

    def __bool__(self) -> bool:
        return self.allowed


class PenstockError(Exception):
    """The base of this package's exceptions."""


class Denied(PenstockError):
    """`reserve` did not get its turn."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision


class Refused(PenstockError):
    """Penstock has refused the call as malformed or too large, or a settle for its amounts."""


class Unsettled(PenstockError):
    """No attempt at a settle was confirmed. The estimate may stay, and the slots wait for `hold`."""


def seconds(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9


def decision_of(answer: wire.CheckResponse, check: Check) -> Decision:
    limits = tuple(
        LimitStatus(
            own.name,
            own.allowed,
            own.limit,
            own.remaining,
            seconds(own.reset_after),
            own.shortage or None,
            own.used,
            own.credit,
        )
        for own in answer.limits
    )
    has_retry_time = not answer.allowed and answer.HasField("retry_after")
    return Decision(
        allowed=answer.allowed,
        attempts=check.attempts,
        retry_after=seconds(answer.retry_after) if has_retry_time else None,
        degraded=answer.degraded,
        limits=limits,
        _answer=answer,
        _check=check,
    )
