"""The client for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Self, TypeVar

import grpc

from ._call import Call, Usage
from ._decision import Decision, Denied, seconds
from ._plans import Attempt, Plan, Plans, WhenAway, renewal_interval
from ._settings import RetryBudget, Tls, channel_options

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
        self._plans = Plans(addresses, when_away, retry_budget or RetryBudget())
        self._timeout = timeout
        self._credentials = tls._credentials() if tls else None
        self._options = channel_options(tls)
        self._settles: set[asyncio.Task[None]] = set()

    async def check(self, call: Call) -> Decision:
        """Asks once. If a leaky bucket admits the call, this returns when its turn has come."""
        return await self.acquire(call, 0)

    async def acquire(self, call: Call, patience: float) -> Decision:
        """Asks until the call is allowed, or waiting would outlast `patience` seconds."""
        decision = await self._run(self._plans.acquire(call._request, patience))
        await asyncio.sleep(seconds(decision._answer.delay))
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
        await asyncio.gather(*self._settles, return_exceptions=True)
        for channel in self._channels:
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
            # In a task of its own, which goes on even if this one is cancelled again.
            settling = asyncio.create_task(
                self._run(self._plans.close_reservation(decision, usage))
            )
            self._settles.add(settling)
            settling.add_done_callback(self._settles.discard)
            await asyncio.shield(settling)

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
            if isinstance(step, Attempt):
                outcome = await self._send(step)
            else:
                await asyncio.sleep(step)

    async def _send(self, attempt: Attempt) -> bytes | grpc.RpcError:
        method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        method = self._channels[attempt.replica].unary_unary(attempt.path)
        try:
            return await method(attempt.message.SerializeToString(), timeout=self._timeout)
        except grpc.RpcError as error:
            return error
