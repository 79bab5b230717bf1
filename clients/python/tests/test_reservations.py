"""`reserve`, and the middleware."""

import asyncio
import time
import uuid
from decimal import Decimal

import pytest
from conftest import NEVER, eventually

from penstock_client import AsyncClient, Call, Client, Denied, LimitMiddleware, Usage

STREAM = Call("test", {"stream": "v"})
METERED = Call("test", {"slots": "v"}, {"tokens": "v"}, amounts={"output": 100})


def run(server, work):
    async def with_client():
        async with AsyncClient(server.address, when_away="closed", timeout=NEVER) as client:
            return await work(client)

    return asyncio.run(with_client())


def test_a_reservation_outlives_its_hold(server):
    def in_a_thread():
        with (
            Client(server.address, when_away="closed", timeout=NEVER) as client,
            client.reserve(STREAM, NEVER),
        ):
            time.sleep(3)
            return server.status("stream") == (1, 1)

    async def in_a_task(client):
        async with client.reserve(STREAM, NEVER):
            await asyncio.sleep(3)
            return server.status("stream") == (1, 1)

    # A starved machine can miss the renewals, and then gets another try.
    eventually(in_a_thread)
    eventually(lambda: run(server, in_a_task))
    assert server.status("stream") == (0, 1)


def test_an_error_settles_with_what_was_used(server):
    with Client(server.address, when_away="closed", timeout=NEVER) as client:
        with pytest.raises(ZeroDivisionError), client.reserve(METERED) as usage:
            usage.amounts["output"] = 7
            usage.cost = 1 // 0
        assert (server.status("slots"), server.status("tokens")) == ((0, 9), (7, 1000))
        with pytest.raises(Denied) as denial, client.reserve(Call("test", {"once": "v"}, cost=2)):
            pytest.fail("it was denied")
        assert denial.value.decision.limits[0].name == "once"


@pytest.mark.parametrize(
    ("usage", "limit"),
    [(Usage(status=429), 9), (Usage(status=503), 8), (Usage(overloaded=True), 8)],
)
def test_overload_lowers_a_crowded_adaptive_limit(server, connect, usage, limit):
    client = connect(server.address)
    for _ in range(4):
        for decision in [client.check(Call("test", {"slots": "v"})) for _ in range(8)]:
            assert client.settle(decision, usage)
    assert server.status("slots") == (0, limit)


@pytest.mark.parametrize(
    ("status", "retry_after", "seconds"),
    [
        (301, "500", 0),
        (429, "soon", 0),
        (429, "Thu, 01 Jan 1970 00:00:00 GMT", 0),
        (429, "Fri, 01 Jan 99999 00:00:00 GMT", 0),
        (429, "500", 500),
        (503, "Fri, 01 Jan 2100 00:00:00 GMT", 600),
    ],
)
def test_a_provider_s_retry_after_pauses_every_replica(
    three_replicas, connect, status, retry_after, seconds
):
    clients = [connect(server.address) for server in three_replicas]
    call = Call("test", {"provider": uuid.uuid4().hex})
    with clients[0].reserve(call) as usage:
        usage.record_response(status, {"Retry-After": retry_after})
    for client in clients:
        decision = client.check(call)
        assert decision.allowed == (seconds == 0)
        assert seconds - 120 <= (decision.retry_after or 0) <= seconds


def test_usage_that_cannot_be_charged_is_logged_and_the_rest_is_settled(server, caplog):
    with Client(server.address, when_away="closed", timeout=NEVER) as client:
        with client.reserve(METERED) as usage:
            usage.cost, usage.amounts = "42", {"output": Decimal("6.5"), "cached": None}
            with pytest.raises(AttributeError):
                usage.costs = 1
        assert (server.status("slots"), server.status("tokens")) == ((0, 9), (7, 1000))

    async def without_hold(client):
        async with client.reserve(Call("test", {"many": "v"})) as usage:
            usage.cost = 500

    run(server, without_hold)
    no_count, no_reservation = caplog.messages
    assert "cost is '42'" in no_count and "no reservation" in no_reservation


def test_a_task_that_is_cancelled_twice_still_settles(server):
    async def cancel(client):
        inside = asyncio.Event()

        async def work():
            async with client.reserve(METERED) as usage:
                usage.amounts["output"] = 7
                inside.set()
                await asyncio.Event().wait()

        task = asyncio.create_task(work())
        await inside.wait()
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])

    run(server, cancel)
    assert (server.status("slots"), server.status("tokens")) == ((0, 9), (7, 1000))


def test_a_task_that_is_cancelled_before_its_block_pays_nothing(server):
    async def cancel(client):
        queued = Call(
            "test", {"slots": "v"}, {"slow": "v"}, {"tokens": "v"}, amounts={"output": 100}
        )
        await client.check(Call("test", {"slow": "v"}))
        for in_the_queue in (False, True):
            task = asyncio.create_task(client.check(queued))
            await asyncio.sleep(0)
            if in_the_queue:
                await asyncio.to_thread(eventually, lambda: server.status("slots")[0] == 1)
            task.cancel()
            await asyncio.wait([task])
            await client.close()
            assert (server.status("slots"), server.status("tokens")) == ((0, 9), (0, 1000))

    run(server, cancel)


def test_a_block_that_outlives_its_client_still_settles(server):
    client = Client(server.address, when_away="closed", timeout=NEVER)
    with client.reserve(METERED) as usage:
        usage.amounts["output"] = 7
        client.close()

    async def close_early(client):
        async with client.reserve(METERED) as usage:
            usage.amounts["output"] = 7
            await client.close()

    run(server, close_early)
    assert (server.status("slots"), server.status("tokens")) == ((0, 9), (14, 1000))


def test_the_middleware_passes_on_the_server_s_answer_and_tells_it_of_the_response(server):
    async def app(scope, receive, send):
        status = 503 if scope["path"] in ("slots", "provider") else 200
        headers = [(b"Retry-After", b"500")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if scope["path"] == "tokens":
            scope["penstock.usage"] = Usage(amounts={"output": 7})
        held = server.status("slots")[0] if scope["path"] == "slots" else 0
        await send({"type": "http.response.body", "body": b"%d" % held})

    async def browse(client):
        limited = LimitMiddleware(
            app, client, lambda scope: Call("test", {scope["path"]: "v"}) if scope["path"] else None
        )

        async def get(path):
            sent = asyncio.Queue()
            await limited({"type": "http", "path": path}, None, sent.put)
            start, body = sent.get_nowait(), sent.get_nowait()
            return start["status"], dict(start.get("headers", ())), body["body"]

        assert (await get("once"))[1][b"ratelimit-remaining"] == b"0"
        status, headers, body = await get("once")
        assert (status, headers[b"content-type"]) == (429, b"application/problem+json")
        assert int(headers[b"retry-after"]) > NEVER and body.endswith(b'["once"]}')
        assert (await get("slots"))[2] == b"1" and server.status("slots") == (0, 9)
        assert (await get("provider"))[0] == 503
        status, headers, _ = await get("provider")
        assert status == 429 and 380 < int(headers[b"retry-after"]) <= 500
        assert (await get("tokens"))[0] == 200 and server.status("tokens") == (7, 1000)
        server.kill()
        assert [(await get(path))[0] for path in ("many", "")] == [503, 200]

    run(server, browse)
