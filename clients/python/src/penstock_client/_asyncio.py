"""The client for asyncio."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import grpc

from ._attempts import Attempt, Outcome, Plan, failure_of
from ._call import Call, Usage
from ._check import Check
from ._decision import Decision, Denied, PenstockError, seconds
from ._plans import Plans, WhenAway
from ._replicas import Replicas
from ._reservation import Reservation, check_and_usage
from ._settings import RetryBudget, Tls, call_metadata, channel_options, check_seconds
from ._settles import Settles
from ._warnings import log

T = TypeVar("T")


@dataclass
class LoopState:
    """Channels and tasks work only in the event loop that made them."""

    channels: list[grpc.aio.Channel] = field(default_factory=list)
    unfinished: set[asyncio.Task[Any]] = field(default_factory=set)


class AsyncClient:
    """As `Client`. Each event loop that uses it gets connections of its own."""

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
        self._loops: dict[asyncio.AbstractEventLoop, LoopState] = {}
        self._loops_lock = threading.Lock()

    async def check(self, call: Call) -> Decision:
        """Asks once. If a leaky bucket admits the call, this returns when its turn has come."""
        return await self.acquire(call, 0)

    async def acquire(self, call: Call, patience: float) -> Decision:
        """Asks until the call is allowed, or waiting would outlast `patience` seconds."""
        decision = await self._decide(Check(call._request), patience)
        await self._wait_for_turn(decision)
        return decision

    async def settle(self, decision: Decision | Reservation, usage: Usage | None = None) -> bool:
        """As `Client.settle`. It goes on even if its caller is cancelled."""
        plan = self._settles.settle(*check_and_usage(decision, usage))
        settling = self._finish(self._run(plan))
        await asyncio.wait([settling])
        return settling.result()

    @asynccontextmanager
    async def reserve(self, call: Call, patience: float = 0) -> AsyncIterator[Reservation]:
        """Acquires, or raises `Denied`. Renews while the block runs, and settles however it ends.

        The check has a request id, so it is repeated if its reply is lost, and charged once.
        """
        decision = await self._decide(Check(call._request, needs_id=True), patience)
        if not decision:
            raise Denied(decision)
        async with self._holding(decision) as reservation:
            yield reservation

    async def close(self) -> None:
        """Waits for this event loop's settles that are on their way."""
        own = self._own_loop()
        while own.unfinished:
            await asyncio.wait(own.unfinished)
        # A block that is still open connects again, to settle.
        channels, own.channels = own.channels, []
        for channel in channels:
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _decide(self, check: Check, patience: float) -> Decision:
        plan = self._plans.acquire(check, patience)
        if check.has_callers_id:
            # A cancellation reaches the server, which undoes only this attempt.
            return await self._run(plan)
        sending: asyncio.Task[Outcome] | None = None
        decision = None

        async def send(attempt: Attempt) -> Outcome:
            """The attempt outlasts a cancellation, since its answer may be on its way."""
            nonlocal sending
            sending = self._finish(self._send(attempt))
            outcome = await asyncio.shield(sending)
            sending = None
            return outcome

        try:
            decision = await self._run(plan, send)
            return decision
        finally:
            if not decision and (sending or check.may_be_open):
                self._finish(self._give_back(check, sending))

    async def _wait_for_turn(self, decision: Decision) -> None:
        try:
            await asyncio.sleep(seconds(decision._answer.delay))
        except asyncio.CancelledError:
            self._finish(self._give_back(decision._check))
            raise

    async def _give_back(self, check: Check, sending: Awaitable[Outcome] | None = None) -> None:
        if sending:
            check.note(await sending)
        await self._run(self._settles.give_back(check))

    @asynccontextmanager
    async def _holding(
        self, decision: Decision, is_held_back: Callable[[], bool] = lambda: False
    ) -> AsyncIterator[Reservation]:
        """If the work `is_held_back` at the end and has no usage, the reservation is given back."""
        check, reservation = decision._check, Reservation(decision)
        if not check.may_be_open:
            await self._wait_for_turn(decision)
            try:
                yield reservation
            finally:
                # It sends nothing, and only warns of usage that cannot be charged.
                await self._run(self._settles.close(check, reservation))
            return
        keeping_open = asyncio.create_task(self._run(self._plans.keep_open(check)))
        try:
            await self._wait_for_turn(decision)
            try:
                yield reservation
            finally:
                keeping_open.cancel()
                if is_held_back() and reservation.cost is None and not reservation.amounts:
                    plan = self._settles.give_back(check)
                else:
                    plan = self._settles.close(check, reservation)
                await asyncio.wait([self._finish(self._run(plan))], timeout=self._timeout)
        finally:
            keeping_open.cancel()

    def _finish(self, work: Coroutine[None, None, T]) -> asyncio.Task[T]:
        """Runs it in a task of its own, which goes on even if the caller's is cancelled."""
        task = asyncio.create_task(work)
        unfinished = self._own_loop().unfinished
        unfinished.add(task)
        task.add_done_callback(unfinished.discard)
        task.add_done_callback(self._log_failure)
        return task

    def _log_failure(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled():
            log.error("the loop ended during a check or a settle: await `close` first")
        elif (error := task.exception()) and not isinstance(error, PenstockError):
            log.error("a check or a settle has failed", exc_info=error)

    def _own_loop(self) -> LoopState:
        loop = asyncio.get_running_loop()
        if loop not in self._loops:
            with self._loops_lock:
                # A channel disconnects when it is collected.
                running = {old: own for old, own in self._loops.items() if not old.is_closed()}
                self._loops = {**running, loop: LoopState()}
        return self._loops[loop]

    def _channel(self, replica: int) -> grpc.aio.Channel:
        own, credentials, options = self._own_loop(), self._credentials, self._options
        own.channels = own.channels or [
            grpc.aio.secure_channel(address, credentials, options)
            if credentials
            else grpc.aio.insecure_channel(address, options)
            for address in self._replicas.addresses
        ]
        return own.channels[replica]

    async def _run(
        self, plan: Plan[T], send: Callable[[Attempt], Awaitable[Outcome]] | None = None
    ) -> T:
        outcome: Outcome | None = None
        while True:
            try:
                step = plan.send(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            if isinstance(step, Attempt):
                outcome = await (send or self._send)(step)
            else:
                await asyncio.sleep(step)

    async def _send(self, attempt: Attempt) -> Outcome:
        method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        method = self._channel(attempt.replica).unary_unary(attempt.path)
        message = attempt.message.SerializeToString()
        timeout = min(self._timeout, attempt.longest)
        try:
            return await method(message, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            return failure_of(error, timeout < self._timeout)
