"""What Penstock answers. Times are in seconds."""

from dataclasses import dataclass, field

from google.protobuf.duration_pb2 import Duration

from . import limiter_pb2 as wire


@dataclass(frozen=True)
class LimitStatus:
    """One limit, as the call left it."""

    name: str
    allowed: bool
    limit: int
    remaining: int
    reset_after: float
    shortage: str | None
    """If a fair limit denies: "share" or "pool"."""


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
    _replica: int = field(default=0, repr=False)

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
    """Penstock has refused the call as malformed or too large."""


class Unsettled(PenstockError):
    """No attempt at a settle was confirmed. The estimate may stay, and the slots wait for `hold`."""


def seconds(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9


def decision_of(answer: wire.CheckResponse, replica: int, attempts: int) -> Decision:
    limits = tuple(
        LimitStatus(
            own.name,
            own.allowed,
            own.limit,
            own.remaining,
            seconds(own.reset_after),
            own.shortage or None,
        )
        for own in answer.limits
    )
    has_retry_time = not answer.allowed and answer.HasField("retry_after")
    return Decision(
        allowed=answer.allowed,
        attempts=attempts,
        retry_after=seconds(answer.retry_after) if has_retry_time else None,
        degraded=answer.degraded,
        limits=limits,
        _answer=answer,
        _replica=replica,
    )
