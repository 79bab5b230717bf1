"""What is asked of Penstock."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import MAXYEAR, timedelta
from decimal import Decimal
from email.utils import mktime_tz, parsedate_tz
from numbers import Real

from . import limiter_pb2 as wire
from ._warnings import log

LONGEST_PAUSE = 600


@dataclass(frozen=True)
class Descriptor:
    """A descriptor with a cost of its own."""

    entries: Mapping[str, str]
    cost: int


class Call:
    """Some descriptors of one domain, which are decided together.

    A descriptor's keys are in the order in which the policy nests them. A cost of 0 only reads, and
    under `hold` the cost is an estimate. `amounts` are for limits with a price list.

    A `request_id` makes every check of this call a repeat of the first, which is charged once. It
    must be hard to guess, and no end user may choose it.
    """

    def __init__(
        self,
        domain: str,
        *descriptors: Mapping[str, str] | Descriptor,
        cost: int = 1,
        amounts: Mapping[str, int] | None = None,
        request_id: str | None = None,
    ) -> None:
        if request_id == "":
            raise ValueError("request_id must not be empty: leave it out, or give None")
        # The client does a leaky bucket's waiting, so that a call's deadline can be short.
        self._request = wire.CheckRequest(
            domain=domain, amounts=amounts, no_wait=True, request_id=request_id
        )
        for given in descriptors:
            own = given if isinstance(given, Descriptor) else Descriptor(given, cost)
            entries = [wire.Entry(key=key, value=value) for key, value in own.entries.items()]
            self._request.descriptors.add(entries=entries, cost=own.cost)


@dataclass(slots=True)
class Usage:
    """What a call has really used. Whatever it leaves out keeps its estimate."""

    cost: int | None = None
    amounts: dict[str, int] = field(default_factory=dict)
    overloaded: bool = False
    """The service turned the call away, or timed out. It counts against an adaptive limit."""
    status: int | None = None
    """The service's response code. The policy says which codes count as overload."""
    pause: float | timedelta | None = None
    """How many seconds the call's `pausable` limits are to deny every caller, up to ten minutes."""

    def record_response(self, status: int, headers: Mapping[str, str]) -> None:
        """Takes `status` from the service's response, and `pause` from the `Retry-After` of a 429
        or a 503."""
        self.status = status
        for name, value in headers.items():
            if status in (429, 503) and name.lower() == "retry-after":
                self.pause = read_retry_after(value) or self.pause

    def _request(self) -> wire.SettleRequest:
        """A figure that is no count is left out, so that the rest is still settled."""
        counts = {str(name): count_of(name, own) for name, own in self.amounts.items()}
        request = wire.SettleRequest(
            cost=count_of("cost", self.cost),
            amounts={name: own for name, own in counts.items() if own is not None},
            overloaded=bool(self.overloaded),
            status=self.status if isinstance(self.status, int) and 0 < self.status < 1000 else 0,
        )
        pause = self.pause.total_seconds() if isinstance(self.pause, timedelta) else self.pause
        if isinstance(pause, Real | Decimal) and float(pause) > 0:
            request.pause.FromTimedelta(timedelta(seconds=min(float(pause), LONGEST_PAUSE)))
        elif pause:
            log.warning("the usage's pause is %r, which is no number of seconds", pause)
        return request


def read_retry_after(text: str) -> float | None:
    """The header has a number of seconds or a date. None if it has neither, or has passed."""
    try:
        seconds = float(text)
    except ValueError:
        date = parsedate_tz(text)
        seconds = mktime_tz(date) - time.time() if date and 1 <= date[0] <= MAXYEAR else 0
    return seconds if 0 < seconds < math.inf else None


def count_of(name: str, figure: object) -> int | None:
    """A fraction is rounded up."""
    if isinstance(figure, Real | Decimal) and 0 <= float(figure) < 2**64:
        return math.ceil(float(figure))
    if figure is not None:
        log.warning("the usage's %s is %r, which is no count, so its estimate stays", name, figure)
    return None
