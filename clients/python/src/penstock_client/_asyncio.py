"""The client for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, Self, TypeVar

import grpc

from . import limiter_pb2 as wire
from ._call import Call, Usage
from ._decision import Decision, Denied, decision_of, seconds
from ._plans import Attempt, Plan, Plans, WhenAway, renewal_interval
from ._settings import RetryBudget, Tls, channel_options
from ._warnings import log

T = TypeVar("T")


class AsyncClient:
    """As `Client`. It belongs to the event loop that makes its first call."""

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
        self._unfinished: set[asyncio.Task[Any]] = set()

    async def check(self, call: Call) -> Decision:
        """Asks once. If a leaky bucket admits the call, this returns when its turn has come."""
        return await self.acquire(call, 0)

    async def acquire(self, call: Call, patience: float) -> Decision:
        """Asks until the call is allowed, or waiting would outlast `patience` seconds."""
        decision = await self._run(self._plans.acquire(call._request, patience))
        try:
            await asyncio.sleep(seconds(decision._answer.delay))
        except asyncio.CancelledError:
            self._finish(self._close_reservation(decision, Usage()))
            raise
        return decision

    async def settle(self, decision: Decision, usage: Usage | None = None) -> bool:
        """For a decision of `check` or `acquire`. False if it has no open reservation."""
        return await self._run(self._plans.settle(decision, usage or Usage()))

    @asynccontextmanager
    async def reserve(self, call: Call, patience: float = 0) -> AsyncIterator[Usage]:
        """Acquires, or raises `Denied`. Renews while the block runs, and settles however it ends."""
        decision = await self._run(self._plans.acquire(call._request, patience))
        if not decision:
            raise Denied(decision)
        async with self._holding(decision) as usage:
            yield usage

    async def close(self) -> None:
        """Waits for the settles that are on their way."""
        while self._unfinished:
            await asyncio.wait(self._unfinished)
        # A block that is still open connects again, to settle.
        for channel in vars(self).pop("_channels", ()):
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @asynccontextmanager
    async def _holding(self, decision: Decision) -> AsyncIterator[Usage]:
        usage = Usage()
        if not decision._answer.reservation:
            await asyncio.sleep(seconds(decision._answer.delay))
            try:
                yield usage
            finally:
                await self.settle(decision, usage)
            return
        renewing = asyncio.create_task(self._renew(decision))
        try:
            await asyncio.sleep(seconds(decision._answer.delay))
            yield usage
        finally:
            renewing.cancel()
            await asyncio.shield(self._finish(self._close_reservation(decision, usage)))

    def _finish(self, work: Coroutine[None, None, T]) -> asyncio.Task[T]:
        """Runs it in a task of its own, which goes on even if the caller's is cancelled."""
        task = asyncio.create_task(work)
        self._unfinished.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._unfinished.discard(task)
        if task.cancelled():
            log.warning("the loop ended during a check or a settle: await `close` first")

    async def _close_reservation(self, decision: Decision, usage: Usage) -> None:
        await self._run(self._plans.close_reservation(decision, usage))

    async def _renew(self, decision: Decision) -> None:
        while True:
            await asyncio.sleep(renewal_interval(decision))
            await self._run(self._plans.renew(decision))

    @cached_property
    def _channels(self) -> list[grpc.aio.Channel]:
        """Made late, since a channel is tied to the loop that is running."""
        credentials, options = self._credentials, self._options
        return [
            grpc.aio.secure_channel(own, credentials, options)
            if credentials
            else grpc.aio.insecure_channel(own, options)
            for own in self._plans.replicas.addresses
        ]

    async def _run(self, plan: Plan[T]) -> T:
        outcome: bytes | grpc.RpcError | None = None
        while True:
            try:
                step = plan.send(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            if not isinstance(step, Attempt):
                await asyncio.sleep(step)
            elif step.method == "Check":
                outcome = await self._send_check(step)
            else:
                outcome = await self._send(step)

    async def _send_check(self, attempt: Attempt) -> bytes | grpc.RpcError:
        """A caller who leaves before the answer still frees its slots."""
        sending = self._finish(self._send(attempt))

        async def free() -> None:
            if isinstance(outcome := await sending, bytes):
                answer = wire.CheckResponse.FromString(outcome)
                await self._close_reservation(decision_of(answer, attempt.replica, 1), Usage())

        try:
            return await asyncio.shield(sending)
        except asyncio.CancelledError:
            self._finish(free())
            raise

    async def _send(self, attempt: Attempt) -> bytes | grpc.RpcError:
        method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        method = self._channels[attempt.replica].unary_unary(attempt.path)
        try:
            return await method(attempt.message.SerializeToString(), timeout=self._timeout)
        except grpc.RpcError as error:
            return error
