"""Takes the steps of clients/scenarios with the client for `asyncio` or for `threads`."""

import asyncio
import json
import logging
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress

from penstock_client import (
    AsyncClient,
    Call,
    Client,
    Denied,
    Descriptor,
    LimitMiddleware,
    Refused,
    RetryBudget,
    Tls,
    Unsettled,
)

IS_ASYNC = sys.argv[1] == "asyncio"
ERRORS = {Refused: "refused", Unsettled: "unsettled", ValueError: "settings"}


def call_of(given):
    descriptors = [Descriptor({own["key"]: given["value"]}, own["cost"]) for own in given["call"]]
    settings = {name: given.get(name) for name in ("amounts", "request_id")}
    return Call(given["domain"], *descriptors, **settings)


def shown(decision):
    fields = ("allowed", "away", "attempts", "retry_after")
    answer = {name: getattr(decision, name) for name in fields}
    return {**answer, "used": [own.used for own in decision.limits], "id": decision.reservation_id}


async def app(scope, receive, send):
    action = scope["path"].rpartition("/")[2]
    status = int(action) if action.isdigit() else 200
    headers = [(b"Retry-After", b"500")] if action.isdigit() else []
    if action == "usage":
        scope["penstock.usage"].amounts = {"output": 7}
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": b"", "more_body": action == "stream"})
    while action == "stream" and (await receive())["type"] != "http.disconnect":
        pass


class Driver:
    def __init__(self):
        self.blocks, self.held = AsyncExitStack(), []

    async def run(self, method, *arguments):
        method = getattr(self.client, method)
        return await (method(*arguments) if IS_ASYNC else asyncio.to_thread(method, *arguments))

    async def connect(self, given):
        settings = {name: given.get(name) for name in ("when_away", "timeout", "settle_timeout")}
        if "retries" in given:
            settings["retry_budget"] = RetryBudget(given["retries"], 0, 0)
        if tls := given.get("tls"):
            settings["tls"] = Tls(tls["ca"], tls["cert"], tls["key"])
        kind = AsyncClient if IS_ASYNC else Client
        self.client = kind(given["to"], token=given.get("token"), **settings)

    async def check(self, given):
        return shown(await self.run("check", call_of(given)))

    async def acquire(self, given):
        return shown(await self.run("acquire", call_of(given), given["patience"]))

    async def reserve(self, given):
        block, blocks = self.client.reserve(call_of(given), given["patience"]), self.blocks
        try:
            held = (
                await blocks.enter_async_context(block) if IS_ASYNC else blocks.enter_context(block)
            )
        except Denied as denial:
            return shown(denial.decision)
        self.held.append(held)
        return shown(held.decision)

    async def crowd(self, given):
        answers = await asyncio.gather(*(self.acquire(given) for _ in range(given["callers"])))
        return {name: sum(own[name] for own in answers) for name in ("allowed", "attempts")}

    async def use(self, given):
        for usage in self.held:
            usage.cost, usage.amounts = given.get("cost"), given.get("amounts", {})
            usage.overloaded = given.get("overloaded", False)
            if "status" in given:
                usage.record_response(
                    given["status"], {"Retry-After": given.get("retry_after", "")}
                )

    async def settle(self, _):
        await self.run("settle", self.held[-1])
        return {"state": self.held[-1].state}

    async def end(self, _):
        await self.blocks.aclose()
        self.held = []

    async def flush(self, _):
        await self.run("close")

    async def start(self, given):
        self.started = asyncio.create_task(self.reserve(given))

    async def cancel(self, _):
        self.started.cancel()
        with suppress(asyncio.CancelledError):
            await self.started
            return {"error": "it was not cancelled"}

    async def serve(self, given):
        import uvicorn

        def describe(scope):
            key = scope["path"].split("/")[1]
            if key != "free":
                settings = {"amounts": {"output": 100}, "request_id": given.get("request_id")}
                return Call("test", {key: given["value"]}, **settings)

        inner = app
        for key in reversed(given.get("inner", ())):
            call = Call("test", {key: given["value"]})
            inner = LimitMiddleware(inner, self.client, lambda _, call=call: call)
        limited = LimitMiddleware(inner, self.client, describe, reserve=given.get("reserve", False))
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(limited, lifespan="off", log_level="warning"))
        self.serving = asyncio.create_task(server.serve([listener]))
        return {"address": f"127.0.0.1:{listener.getsockname()[1]}"}


async def main():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))
    driver = Driver()
    while line := await asyncio.to_thread(sys.stdin.readline):
        given = json.loads(line)
        try:
            answer = await getattr(driver, given["step"])(given)
        except tuple(ERRORS) as error:
            answer = {"error": ERRORS[type(error)]}
        print(json.dumps(answer or {}), flush=True)


logging.basicConfig()
asyncio.run(main())
