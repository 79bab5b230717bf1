"""What the block of `reserve` is given."""

from ._call import Usage
from ._check import Check, SettleState
from ._decision import Decision


class Reservation(Usage):
    """The usage to fill in, along with what Penstock has said about the call."""

    __slots__ = ("decision",)

    def __init__(self, decision: Decision) -> None:
        super().__init__()
        self.decision = decision

    @property
    def id(self) -> str | None:
        """Whoever knows it can settle, so keep it out of logs. None if there is no reservation."""
        return self.decision.reservation_id

    @property
    def state(self) -> SettleState | None:
        """None until a replica has answered the settle."""
        return self.decision.settle_state

    @property
    def error(self) -> Exception | None:
        """`Refused` or `Unsettled`, if the usage could not be settled as it was given."""
        return self.decision._check.error


def check_and_usage(settled: Decision | Reservation, usage: Usage | None) -> tuple[Check, Usage]:
    """Reads the arguments of `settle`."""
    if isinstance(settled, Reservation):
        return settled.decision._check, usage or settled
    return settled._check, usage or Usage()
