"""The client for threads."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Self, TypeVar

import grpc

from ._call import Call, Usage
from ._decision import Decision, Denied, seconds
from ._plans import Attempt, Plan, Plans, WhenAway, renewal_interval
from ._settings import RetryBudget, Tls, channel_options

T = TypeVar("T")


class Client:
    """One serves any number of threads. Make it after a fork, as gRPC requires.

    Each address is the HOST:PORT of a replica's gRPC listener, or of a balancer. `when_away` is the
    answer when Penstock gives none, and `timeout` the deadline of each attempt, in seconds.
    """

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        when_away: WhenAway,
        timeout: float = 0.5,
        tls: Tls | None = None,
        retry_budget: RetryBudget | None = None,
    ) -> None:
        self._plans = Plans(addresses, when_away, timeout, retry_budget or RetryBudget())
        self._timeout = timeout
        self._credentials = tls._credentials() if tls else None
        self._options = channel_options(tls)

    def check(self, call: Call) -> Decision:
        """Asks once. If a leaky bucket admits the call, this returns when its turn has come."""
        return self.acquire(call, 0)

    def acquire(self, call: Call, patience: float) -> Decision:
        """Asks until the call is allowed, or waiting would outlast `patience` seconds."""
        decision = self._run(self._plans.acquire(call._request, patience))
        time.sleep(seconds(decision._answer.delay))
        return decision

    def settle(self, decision: Decision, usage: Usage | None = None) -> bool:
        """For a decision of `check` or `acquire`. False if it has no open reservation."""
        return self._run(self._plans.settle(decision, usage or Usage()))

    @contextmanager
    def reserve(self, call: Call, patience: float = 0) -> Iterator[Usage]:
        """Acquires, or raises `Denied`. Renews while the block runs, and settles however it ends."""
        decision = self._run(self._plans.acquire(call._request, patience))
        if not decision:
            raise Denied(decision)
        usage, ended = Usage(), threading.Event()
        try:
            if decision._answer.reservation:
                threading.Thread(target=self._renew, args=(decision, ended), daemon=True).start()
            time.sleep(seconds(decision._answer.delay))
            yield usage
        finally:
            ended.set()
            self._run(self._plans.close_reservation(decision, usage))

    def close(self) -> None:
        # A block that is still open connects again, to settle.
        for channel in vars(self).pop("_channels", ()):
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _renew(self, decision: Decision, ended: threading.Event) -> None:
        while not ended.wait(renewal_interval(decision)):
            self._run(self._plans.renew(decision))

    @cached_property
    def _channels(self) -> list[grpc.Channel]:
        credentials, options = self._credentials, self._options
        return [
            grpc.secure_channel(own, credentials, options)
            if credentials
            else grpc.insecure_channel(own, options)
            for own in self._plans.replicas.addresses
        ]

    def _run(self, plan: Plan[T]) -> T:
        outcome: bytes | grpc.RpcError | None = None
        while True:
            try:
                step = plan.send(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            if isinstance(step, Attempt):
                outcome = self._send(step)
            else:
                time.sleep(step)

    def _send(self, attempt: Attempt) -> bytes | grpc.RpcError:
        method: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        method = self._channels[attempt.replica].unary_unary(attempt.path, None, None)
        try:
            return method(attempt.message.SerializeToString(), timeout=self._timeout)
        except grpc.RpcError as error:
            return error
