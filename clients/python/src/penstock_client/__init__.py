"""Calls the Penstock rate-limit service."""

from ._asgi import LimitMiddleware
from ._asyncio import AsyncClient
from ._call import Call, Descriptor, Usage
from ._check import SettleState
from ._decision import Decision, Denied, LimitStatus, PenstockError, Refused, Unsettled
from ._reservation import Reservation
from ._settings import RetryBudget, Tls
from ._sync import Client

__all__ = [
    "AsyncClient",
    "Call",
    "Client",
    "Decision",
    "Denied",
    "Descriptor",
    "LimitMiddleware",
    "LimitStatus",
    "PenstockError",
    "Refused",
    "Reservation",
    "RetryBudget",
    "SettleState",
    "Tls",
    "Unsettled",
    "Usage",
]
