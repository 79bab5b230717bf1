"""The steps that plans are made of, and what a failed attempt means.

A plan says when to send, wait and give up, once for both clients. It is a generator that yields an
attempt and is sent its outcome, or yields seconds to sleep.
"""

import math
import random
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

SHORTEST_WAIT = 0.05
LONGEST_JITTER = 2.0
STORE_FAILED = "penstock-store-failed"
REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)
# gRPC has no code for a call that never left. One that it words otherwise counts as in doubt.
NOT_SENT = ("failed to connect to all addresses", "DNS resolution failed", "errors resolving")


@dataclass(frozen=True)
class Attempt:
    replica: int
    method: str
    message: Message
    longest: float = math.inf
    """It is cut short after so many seconds, if that is sooner than the client's timeout."""

    @property
    def path(self) -> str:
        return f"/penstock.v1.Limiter/{self.method}"


class Kind(Enum):
    NOT_SENT = auto()
    """It surely did not leave this process."""
    IN_DOUBT = auto()
    """No reply came, and Penstock may have acted on it."""
    STORE_FAILED = auto()
    """The replica gives back what a check has charged, and goes on trying a settle."""
    REFUSED = auto()
    """It is malformed, too large or not permitted."""


@dataclass(frozen=True)
class Failure:
    kind: Kind
    cause: str
    was_cut_short: bool = False
    """It did not get the whole timeout, so it says nothing of the replica."""


T = TypeVar("T")
Outcome: TypeAlias = bytes | Failure
Plan: TypeAlias = Generator[Attempt | float, Any, T]


def failure_of(error: grpc.RpcError, is_hurried: bool) -> Failure:
    code, cause = error.code(), error.details() or ""
    if code in REFUSALS:
        return Failure(Kind.REFUSED, cause)
    trailers: Iterable[Any] = error.trailing_metadata() or ()
    if any(key == STORE_FAILED for key, _ in trailers):
        return Failure(Kind.STORE_FAILED, cause)
    if code == grpc.StatusCode.UNAVAILABLE and cause.startswith(NOT_SENT):
        return Failure(Kind.NOT_SENT, cause)
    # The server cancels a call whose deadline it sees pass first.
    has_timed_out = code in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
    return Failure(Kind.IN_DOUBT, cause, is_hurried and has_timed_out)


def jitter(scale: float, earlier_waits: int) -> float:
    """A random time, up to one that starts at `scale` and doubles with each earlier wait."""
    longest = max(scale, SHORTEST_WAIT) * (1 << min(earlier_waits, 8))
    return random.random() * min(longest, LONGEST_JITTER)


def backoff(earlier_waits: int) -> float:
    return SHORTEST_WAIT + jitter(2 * SHORTEST_WAIT, earlier_waits)
