"""ASGI middleware that puts HTTP requests and WebSocket handshakes under Penstock's limits."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from . import limiter_pb2 as wire
from ._asyncio import AsyncClient
from ._call import Call
from ._check import Check
from ._decision import Decision

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Message, Receive, Send], Awaitable[None]]

RESPONSE_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")


@dataclass
class Stack:
    """What the middlewares on one request share."""

    is_held_back: bool = False
    """One of them has been asked, and has not admitted the request."""


class LimitMiddleware:
    """Answers a denied request with 429 and the server's headers and body, or with 503 if Penstock
    is away and the client is closed.

    `describe` gives the call for a request's scope, or None to leave it unlimited. A reservation
    lasts until the application returns, and its `Usage` is the scope's "penstock.usage". With
    `reserve`, each check has a request id, as in `AsyncClient.reserve`.

    A WebSocket's handshake is limited as a GET request, and its reservation lasts as long as the
    connection. A server that cannot answer a handshake with 429 answers with 403.
    """

    def __init__(
        self,
        app: App,
        client: AsyncClient,
        describe: Callable[[Message], Call | None],
        *,
        reserve: bool = False,
    ) -> None:
        self._app = app
        self._client = client
        self._describe = describe
        self._reserve = reserve

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        call = None
        if scope["type"] == "http":
            call = self._describe(scope)
        elif scope["type"] == "websocket":
            call = self._describe({"method": "GET", **scope})
        if call is None:
            return await self._app(scope, receive, send)
        request = wire.CheckRequest(for_http=True)
        request.MergeFrom(call._request)
        stack: Stack = scope.get("penstock.stack") or Stack()
        stack.is_held_back = True
        decision = await self._client._decide(Check(request, needs_id=self._reserve), 0)
        if not decision:
            return await refuse(decision, scope, receive, send)

        async with self._client._holding(decision, lambda: stack.is_held_back) as usage:
            stack.is_held_back = False

            async def send_with_headers(message: Message) -> None:
                if message["type"] in RESPONSE_STARTS:
                    own = list(message.get("headers") or ())
                    # An inner middleware's refusal says nothing of the service.
                    if usage.status is None and "status" in message and not stack.is_held_back:
                        usage.record_response(message["status"], decoded(own))
                    taken = {name.lower() for name, _ in own}
                    added = [
                        pair for pair in encoded(decision._answer.headers) if pair[0] not in taken
                    ]
                    message = {**message, "headers": own + added}
                await send(message)

            # ASGI asks for a copy, or the change would leak to the server and to outer middleware.
            scope = {**scope, "penstock.usage": usage, "penstock.stack": stack}
            try:
                await self._app(scope, receive, send_with_headers)
            except TimeoutError:
                usage.overloaded |= not stack.is_held_back
                raise
            finally:
                # The application may have put one of its own there.
                given = scope.get("penstock.usage", usage)
                usage.cost, usage.amounts = given.cost, given.amounts
                usage.overloaded |= given.overloaded
                usage.status, usage.pause = given.status or usage.status, given.pause or usage.pause


async def refuse(decision: Decision, scope: Message, receive: Receive, send: Send) -> None:
    kind = "http.response"
    if scope["type"] == "websocket":
        kind = "websocket.http.response"
        if (await receive())["type"] != "websocket.connect":
            return
        if kind not in (scope.get("extensions") or ()):
            return await send({"type": "websocket.close"})
    answer = decision._answer
    body = answer.denial_body.encode()
    headers = {**answer.headers, "content-length": str(len(body))}
    if answer.denial_content_type:
        headers["content-type"] = answer.denial_content_type
    status = 503 if decision.away else 429
    await send({"type": f"{kind}.start", "status": status, "headers": encoded(headers)})
    await send({"type": f"{kind}.body", "body": body})


def encoded(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers.items()]


def decoded(headers: list[tuple[bytes, bytes]]) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}
