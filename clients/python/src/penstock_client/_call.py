"""What is asked of Penstock."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from . import limiter_pb2 as wire


@dataclass(frozen=True)
class Descriptor:
    """A descriptor with a cost of its own."""

    entries: Mapping[str, str]
    cost: int


class Call:
    """Some descriptors of one domain, which are decided together.

    A descriptor's keys are in the order in which the policy nests them. A cost of 0 only reads, and
    under `hold` the cost is an estimate. `amounts` are for limits with a price list.
    """

    def __init__(
        self,
        domain: str,
        *descriptors: Mapping[str, str] | Descriptor,
        cost: int = 1,
        amounts: Mapping[str, int] | None = None,
    ) -> None:
        # The client does a leaky bucket's waiting, so that a call's deadline can be short.
        self._request = wire.CheckRequest(domain=domain, amounts=amounts, no_wait=True)
        for given in descriptors:
            own = given if isinstance(given, Descriptor) else Descriptor(given, cost)
            entries = [wire.Entry(key=key, value=value) for key, value in own.entries.items()]
            self._request.descriptors.add(entries=entries, cost=own.cost)


@dataclass
class Usage:
    """What a call has really used. Whatever it leaves out keeps its estimate."""

    cost: int | None = None
    amounts: dict[str, int] = field(default_factory=dict)
    overloaded: bool = False
    """The service turned the call away, or timed out. It lowers an adaptive limit."""
