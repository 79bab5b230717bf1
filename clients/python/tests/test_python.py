"""What only the Python client has. The rest is in clients/scenarios, whose policy the server has.

`tests/run` installs the package, and sets PENSTOCK_GRPC_ADDR and PENSTOCK_PID.
"""

import asyncio
import gc
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from decimal import Decimal

import pytest
from fastapi import FastAPI, WebSocket
from fastapi.testclient import TestClient
from starlette.testclient import WebSocketDenialResponse

from penstock_client import AsyncClient, Call, Client, LimitMiddleware, Usage

# Longer than any test, so that no verdict depends on the machine's speed.
NEVER = 600
ADDRESS = os.environ["PENSTOCK_GRPC_ADDR"]
SETTINGS = {"when_away": "closed", "timeout": NEVER, "settle_timeout": NEVER}


class Owner:
    """One that no other test has."""

    def __init__(self):
        self.name = secrets.token_hex(8)

    def call(self, *keys, **settings):
        keys = keys or ("slots", "postgres")
        descriptors = [{key: self.name} for key in keys]
        return Call("test", *descriptors, amounts={"output": 100}, **settings)

    def limits(self, *keys):
        with Client(ADDRESS, **SETTINGS) as client:
            return client.check(self.call(*keys, cost=0)).limits

    def used(self):
        return [own.used for own in self.limits()]


@pytest.fixture
def owner():
    return Owner()


@contextmanager
def frozen_server():
    os.kill(int(os.environ["PENSTOCK_PID"]), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(int(os.environ["PENSTOCK_PID"]), signal.SIGCONT)


def run(work):
    async def with_client():
        async with AsyncClient(ADDRESS, **SETTINGS) as client:
            return await work(client)

    return asyncio.run(with_client())


def test_a_timeout_must_be_a_span():
    for setting in ({"timeout": 0}, {"settle_timeout": float("inf")}):
        with pytest.raises(ValueError, match="above 0"):
            Client(ADDRESS, when_away="open", **setting)


def test_an_error_settles_with_what_was_used(owner):
    with (
        Client(ADDRESS, **SETTINGS) as client,
        pytest.raises(ZeroDivisionError),
        client.reserve(owner.call()) as usage,
    ):
        usage.amounts["output"] = 7
        usage.cost = 1 // 0
    assert (owner.used(), usage.state, usage.error) == ([0, 7], "settled", None)
    assert usage.id not in f"{usage} {usage.decision}"


def test_a_decision_of_check_can_be_settled(owner):
    with Client(ADDRESS, **SETTINGS) as client:
        decision = client.check(owner.call())
        assert client.settle(decision, Usage(amounts={"output": 7}))
    assert (owner.used(), decision.settle_state) == ([0, 7], "settled")


def test_a_figure_that_is_no_count_is_logged_and_the_rest_is_settled(owner, caplog):
    with Client(ADDRESS, **SETTINGS) as client, client.reserve(owner.call()) as usage:
        usage.cost, usage.amounts = "42", {"output": Decimal("6.5"), "cached": None}
        usage.record_response(429, {"Retry-After": "Fri, 01 Jan 99999 00:00:00 GMT"})
        with pytest.raises(AttributeError):
            usage.costs = 1
    [warning] = caplog.messages
    assert owner.used() == [0, 7] and "cost is '42'" in warning and usage.pause is None


def test_a_task_that_is_cancelled_twice_still_settles(owner):
    async def cancel(client):
        inside = asyncio.Event()

        async def work():
            async with client.reserve(owner.call()) as usage:
                usage.amounts["output"] = 7
                inside.set()
                await asyncio.Event().wait()

        task = asyncio.create_task(work())
        await inside.wait()
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])

    run(cancel)
    assert owner.used() == [0, 7]


def test_a_settle_goes_on_when_its_task_is_cancelled(owner):
    async def cancel(client):
        decision = await client.check(owner.call())
        with frozen_server():
            settling = asyncio.create_task(client.settle(decision, Usage(amounts={"output": 7})))
            await asyncio.sleep(0)
            settling.cancel()
            await asyncio.wait([settling])

    run(cancel)
    assert owner.used() == [0, 7]


def test_a_block_that_outlives_its_client_still_settles(owner):
    client = Client(ADDRESS, **SETTINGS)
    with client.reserve(owner.call()) as usage:
        usage.amounts["output"] = 7
        client.close()

    async def close_early(client):
        async with client.reserve(owner.call()) as usage:
            usage.amounts["output"] = 7
            await client.close()

    run(close_early)
    assert owner.used() == [0, 14]


def test_a_program_that_never_closes_its_client_settles_before_it_exits(owner):
    program = f"""
import atexit
from penstock_client import Call, Client
client = Client({ADDRESS!r}, when_away="closed", timeout=1, settle_timeout={NEVER})
call = Call("test", {{"postgres": {owner.name!r}}}, amounts={{"output": 100}})
with client.reserve(call, {NEVER}) as usage:
    usage.amounts["output"] = 7
    print("reserved", flush=True)
    input()
print("ended", flush=True)
atexit.register(lambda: print(usage.state))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        assert child.stdout.readline() == "reserved\n"
        with frozen_server():
            print(file=child.stdin, flush=True)
            ended = child.stdout.readline()
        assert ended == "ended\n" and child.stdout.read() in ("settled\n", "already_settled\n")
    assert owner.used() == [0, 7]


def limited_app(describe):
    app = FastAPI()
    app.add_middleware(LimitMiddleware, client=AsyncClient(ADDRESS, **SETTINGS), describe=describe)

    @app.get("/")
    async def page():
        return "served"

    @app.websocket("/")
    async def talk(socket: WebSocket):
        await socket.accept()
        await socket.send_text(await socket.receive_text())

    return app


def test_one_client_serves_a_new_event_loop_for_each_request_and_keeps_no_old_connections(owner):
    browser = TestClient(limited_app(lambda _: owner.call("many", "slots")))
    assert [browser.get("/").json() for _ in range(3)] == ["served"] * 3
    open_files = len(os.listdir("/proc/self/fd"))
    assert all(browser.get("/").status_code == 200 for _ in range(50))
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) < open_files + 10
    assert [own.used for own in owner.limits("many", "slots")] == [53, 0]


def test_a_websocket_holds_its_slot_and_is_refused_like_a_request(owner):
    app = limited_app(lambda scope: scope["method"] == "GET" and owner.call("once", "slots"))
    with TestClient(app) as browser:
        with browser.websocket_connect("/") as socket:
            assert (b"ratelimit-remaining", b"0") in socket.extra_headers
            assert owner.used()[0] == 1
            socket.send_text("hello")
            assert socket.receive_text() == "hello"
        with pytest.raises(WebSocketDenialResponse) as denial, browser.websocket_connect("/"):
            pytest.fail("the application has run")
        deadline = time.monotonic() + 120
        while owner.used()[0] > 0:
            assert time.monotonic() < deadline
    assert denial.value.status_code == 429 and "retry-after" in denial.value.headers


def test_a_server_that_cannot_answer_a_handshake_is_told_to_close_it(owner):
    async def handshake(client):
        received, sent = asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"type": "websocket.connect"})
        limited = LimitMiddleware(None, client, lambda _: owner.call("once", cost=2))
        await limited({"type": "websocket"}, received.get, sent.put)
        return sent.get_nowait()

    assert run(handshake) == {"type": "websocket.close"}


def test_the_middleware_copies_its_scope_and_takes_the_application_s_own_usage(owner):
    async def app(scope, receive, send):
        scope["penstock.usage"] = Usage(amounts={"output": 7})

    scope = {"type": "http"}
    run(lambda client: LimitMiddleware(app, client, lambda _: owner.call())(scope, None, None))
    assert (scope, owner.used()) == ({"type": "http"}, [0, 7])


def test_the_middleware_takes_a_timeout_for_overload(owner):
    async def time_out(client):
        all_in = asyncio.Barrier(8)

        async def app(scope, receive, send):
            await all_in.wait()
            raise TimeoutError

        limited = LimitMiddleware(app, client, lambda _: owner.call("adaptive"))
        for _ in range(4):
            requests = [limited({"type": "http"}, None, None) for _ in range(8)]
            await asyncio.gather(*requests, return_exceptions=True)

    run(time_out)
    assert owner.limits("adaptive")[0].limit == 8
