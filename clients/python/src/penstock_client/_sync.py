"""The client for threads."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Self, TypeVar

import grpc

from ._attempts import Attempt, Outcome, Plan, failure_of
from ._background import Background
from ._call import Call, Usage
from ._check import Check
from ._decision import Decision, Denied, seconds
from ._plans import Plans, WhenAway
from ._replicas import Replicas
from ._reservation import Reservation, check_and_usage
from ._settings import RetryBudget, Tls, call_metadata, channel_options, check_seconds
from ._settles import Settles

T = TypeVar("T")


class Client:
    """One serves any number of threads. Make it after a fork, as gRPC requires.

    Each address is the HOST:PORT of a replica's gRPC listener, or of a balancer. `when_away` is the
    answer when Penstock gives none, and `timeout` the deadline of each attempt, in seconds. A
    settle is repeated for up to `settle_timeout`. `token` is one of the server's callers file.
    """

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        when_away: WhenAway,
        timeout: float = 0.5,
        settle_timeout: float = 30,
        tls: Tls | None = None,
        token: str | None = None,
        retry_budget: RetryBudget | None = None,
    ) -> None:
        check_seconds("timeout", timeout)
        self._replicas = Replicas(addresses, retry_budget or RetryBudget())
        self._plans = Plans(self._replicas, when_away)
        self._settles = Settles(self._replicas, settle_timeout)
        self._timeout = timeout
        self._credentials = tls._credentials() if tls else None
        self._options = channel_options(tls)
        self._metadata = call_metadata(token)
        self._background = Background(self._advance)

    def check(self, call: Call) -> Decision:
        """Asks once. If a leaky bucket admits the call, this returns when its turn has come."""
        return self.acquire(call, 0)

    def acquire(self, call: Call, patience: float) -> Decision:
        """Asks until the call is allowed, or waiting would outlast `patience` seconds."""
        decision = self._decide(Check(call._request), patience)
        self._wait_for_turn(decision)
        return decision

    def settle(self, decision: Decision | Reservation, usage: Usage | None = None) -> bool:
        """Waits for a replica's answer. False if there is no open reservation.

        It takes a decision of `check` or `acquire`, or the reservation of a block that is still
        running. If it raises `Refused`, the reservation stays open and can be settled again.
        """
        return self._run(self._settles.settle(*check_and_usage(decision, usage)))

    @contextmanager
    def reserve(self, call: Call, patience: float = 0) -> Iterator[Reservation]:
        """Acquires, or raises `Denied`. Renews while the block runs, and settles however it ends.

        The check has a request id, so it is repeated if its reply is lost, and charged once.
        """
        check = Check(call._request, needs_id=True)
        decision = self._decide(check, patience)
        if not decision:
            raise Denied(decision)
        reservation, ended = Reservation(decision), threading.Event()
        try:
            if check.may_be_open:
                threading.Thread(target=self._keep_open, args=(check, ended), daemon=True).start()
            self._wait_for_turn(decision)
            try:
                yield reservation
            finally:
                ended.set()
                self._finish(lambda: self._settles.close(check, reservation), self._timeout)
        finally:
            ended.set()

    def close(self) -> None:
        """Waits for the settles that are on their way."""
        self._background.wait()
        # A block that is still open connects again, to settle.
        for channel in vars(self).pop("_channels", ()):
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decide(self, check: Check, patience: float) -> Decision:
        decision = None
        try:
            decision = self._run(self._plans.acquire(check, patience))
            return decision
        finally:
            if not decision:
                self._give_back(check)

    def _wait_for_turn(self, decision: Decision) -> None:
        try:
            time.sleep(seconds(decision._answer.delay))
        except BaseException:
            self._give_back(decision._check)
            raise

    def _give_back(self, check: Check) -> None:
        self._finish(lambda: self._settles.give_back(check), 0)

    def _keep_open(self, check: Check, ended: threading.Event) -> None:
        plan = self._plans.keep_open(check)
        while (sleep := self._advance(plan)) is not None and not ended.wait(sleep):
            pass

    def _finish(self, make_plan: Callable[[], Plan[None]], patience: float) -> None:
        """Runs a plan here for about `patience` seconds, and leaves the rest to other threads."""
        plan, deadline = make_plan(), time.monotonic() + patience
        try:
            while (sleep := self._advance(plan)) is not None:
                if time.monotonic() + sleep >= deadline:
                    break
                time.sleep(sleep)
        except BaseException:
            # An interrupt may have come in the middle of an attempt, so the plan begins again.
            plan.close()
            self._background.add(make_plan(), 0)
            raise
        if sleep is not None:
            self._background.add(plan, sleep)

    @cached_property
    def _channels(self) -> list[grpc.Channel]:
        credentials, options = self._credentials, self._options
        return [
            grpc.secure_channel(own, credentials, options)
            if credentials
            else grpc.insecure_channel(own, options)
            for own in self._replicas.addresses
        ]

    def _run(self, plan: Plan[T]) -> T:
        try:
            while True:
                time.sleep(self._send_until_sleep(plan))
        except StopIteration as end:
            result: T = end.value
            return result

    def _advance(self, plan: Plan[None]) -> float | None:
        """Runs a plan up to its next sleep and gives the seconds, or None if it has ended."""
        try:
            return self._send_until_sleep(plan)
        except StopIteration:
            return None

    def _send_until_sleep(self, plan: Plan[T]) -> float:
        step = next(plan)
        while isinstance(step, Attempt):
            step = plan.send(self._send(step))
        return step

    def _send(self, attempt: Attempt) -> Outcome:
        method: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        method = self._channels[attempt.replica].unary_unary(attempt.path, None, None)
        message = attempt.message.SerializeToString()
        timeout = min(self._timeout, attempt.longest)
        try:
            return method(message, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            return failure_of(error, timeout < self._timeout)
