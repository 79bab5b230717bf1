"""A call is billed once, at what it used, whatever fails. Each test has both stores behind it."""

import asyncio
import math
import os
import secrets
import signal
import socket
import subprocess
import sys

import pytest
from conftest import NEVER, eventually
from relay import Relay

from penstock_client import (
    AsyncClient,
    Call,
    Client,
    Denied,
    LimitMiddleware,
    Refused,
    RetryBudget,
    Unsettled,
    Usage,
)

POLICY = """
domain: test
policies:
  spend: &spend
    algorithm: fixed_window
    limit: 1000000
    calendar: month
    cost: { input_tokens: 3, output_tokens: 15 }
    hold: 10m
    on_store_failure: closed
descriptors:
- { key: redis, policy: spend }
- { key: postgres, rate_limit: { <<: *spend, store: ledger } }
- { key: slots, rate_limit: { algorithm: concurrency, limit: 9, hold: 10m, on_store_failure: closed } }
- { key: brief, rate_limit: { <<: *spend, store: ledger, hold: 1s } }
- { key: brief_slot, rate_limit: { algorithm: concurrency, limit: 1, hold: 1s } }
- { key: plain, rate_limit: { algorithm: sliding_log, limit: 9, per: 1d } }
"""
ESTIMATE, ESTIMATED_COST = {"input_tokens": 1000, "output_tokens": 4000}, 63_000
USED, COST = {"input_tokens": 20, "output_tokens": 50}, 810
NO_RETRIES = RetryBudget(0, 0, 0)


class Fleet:
    """Replicas on shared stores, and an owner that no other test has."""

    def __init__(self, start_server):
        self._start_server = start_server
        self.owner = secrets.token_hex(8)

    def start(self, store_timeout=f"{NEVER}s"):
        flags = [
            f"--redis=redis://127.0.0.1:{os.environ['REDIS_PORT']}",
            f"--store=ledger={os.environ['POSTGRES_URL']}",
        ]
        flags += [f"--store-timeout={store_timeout}"] if store_timeout else []
        return self._start_server(*flags, policy=POLICY)

    def call(self, **settings):
        descriptors = [{key: self.owner} for key in ("redis", "postgres", "slots")]
        return Call("test", *descriptors, amounts=ESTIMATE, **settings)

    def bill(self, server):
        """The spend in Redis and in PostgreSQL, and the slots that are held."""
        return tuple(server.status(key, self.owner)[0] for key in ("redis", "postgres", "slots"))


@pytest.fixture
def fleet(start_server):
    return Fleet(start_server)


@pytest.fixture
def server(fleet):
    return fleet.start()


@pytest.fixture
def relay(server):
    relay = Relay(server.address)
    yield relay
    relay.close()


def pause_redis(milliseconds):
    with socket.create_connection(("127.0.0.1", int(os.environ["REDIS_PORT"]))) as redis:
        redis.sendall(b"CLIENT PAUSE %d\r\n" % milliseconds)
        assert redis.recv(16) == b"+OK\r\n"


def test_a_settle_outlasts_a_pause_of_redis_with_default_timeouts(fleet, server):
    hurried = fleet.start(store_timeout=None)
    with (
        Client(hurried.address, when_away="closed") as client,
        client.reserve(fleet.call(), NEVER) as usage,
    ):
        usage.amounts = USED
        pause_redis(1000)
    assert usage.state in ("settled", "already_settled") and usage.error is None
    eventually(lambda: fleet.bill(server) == (COST, COST, 0))


def test_a_lost_reply_is_charged_once(fleet, server, relay, connect, caplog):
    client, call = connect(relay.address, settle_timeout=NEVER), fleet.call()
    relay.replies_to_lose = 2
    with client.reserve(call, NEVER) as first:
        assert relay.lost == 2 and first.decision.attempts >= 3
        assert [own.used for own in first.decision.limits] == [ESTIMATED_COST, ESTIMATED_COST, 1]
        first.amounts, relay.replies_to_lose = USED, 1
        assert first.state is None and client.settle(first)
    assert (first.state, fleet.bill(server)) == ("already_settled", (COST, COST, 0))

    with client.reserve(call) as second:
        second.amounts = USED
    assert (second.state, fleet.bill(server)) == ("settled", (2 * COST, 2 * COST, 0))
    assert first.id != second.id and "may not be charged" not in caplog.text
    assert first.id not in f"{caplog.text} {first} {first.decision}"


def test_a_check_that_times_out_goes_to_another_replica(fleet, server, connect):
    stopped = fleet.start()
    client = connect([stopped.address, server.address], timeout=1, settle_timeout=NEVER)
    stopped.process.send_signal(signal.SIGSTOP)
    os.waitpid(stopped.process.pid, os.WUNTRACED)
    attempts = 0
    for _ in range(2):
        with client.reserve(fleet.call(), NEVER) as usage:
            usage.amounts = USED
            attempts += usage.decision.attempts
    client.close()
    assert attempts > 2
    eventually(lambda: fleet.bill(server) == (2 * COST, 2 * COST, 0))


def test_a_caller_s_own_id_makes_any_check_a_repeat(fleet, server, relay, connect):
    client = connect(relay.address, retry_budget=NO_RETRIES)
    plain = Call("test", {"plain": fleet.owner}, request_id="order-1")
    assert client.check(plain) and client.check(plain)
    assert server.status("plain", fleet.owner) == (1, 9)
    with pytest.raises(Refused, match="256 bytes"):
        client.check(fleet.call(request_id="x" * 257))

    call, relay.replies_to_lose = fleet.call(request_id="order-2"), 1
    with pytest.raises(Denied), client.reserve(call):
        pytest.fail("its reply was lost")
    client.close()
    with client.reserve(call, NEVER) as usage:
        assert client.check(call).reservation_id == usage.id
        usage.amounts = USED
    assert (usage.state, fleet.bill(server)) == ("settled", (COST, COST, 0))


@pytest.mark.parametrize("when_away", ["open", "closed"])
def test_a_call_that_gets_no_reply_still_pays_what_it_used(
    fleet, server, relay, connect, when_away
):
    client = connect(relay.address, when_away, settle_timeout=NEVER)
    relay.replies_to_lose, cost = 4, 0
    try:
        with client.reserve(fleet.call()) as usage:
            usage.amounts, cost, decision = USED, COST, usage.decision
    except Denied as denial:
        decision = denial.decision
    assert (decision.away, decision.allowed) == (True, when_away == "open")
    client.close()
    assert (relay.lost, fleet.bill(server)) == (4, (cost, cost, 0))


def test_another_replica_settles_for_one_that_has_died(fleet, server, connect):
    dying = fleet.start()
    addresses = [dying.address, server.address]
    client = connect(addresses, retry_budget=NO_RETRIES, settle_timeout=NEVER)
    with client.reserve(fleet.call()) as first, client.reserve(fleet.call()) as second:
        first.amounts = second.amounts = USED
        dying.kill()
    assert (first.state, second.state) == ("settled", "settled")
    assert fleet.bill(server) == (2 * COST, 2 * COST, 0)


def test_neither_the_breaker_nor_the_retry_budget_stops_a_settle(fleet, server, relay, connect):
    client = connect(relay.address, retry_budget=NO_RETRIES, settle_timeout=NEVER)
    with client.reserve(fleet.call()) as usage:
        usage.amounts, relay.replies_to_lose = USED, 6
    assert (relay.lost, usage.state) == (6, "already_settled")


def test_unknown_amounts_can_be_corrected_and_never_keep_a_slot(fleet, server, connect, caplog):
    client = connect(server.address)
    with client.reserve(fleet.call()) as usage:
        usage.amounts = {"prompt_tokens": 20}
        with pytest.raises(Refused, match="prompt_tokens"):
            client.settle(usage)
        usage.amounts = USED
    assert (usage.state, usage.error, fleet.bill(server)) == ("settled", None, (COST, COST, 0))

    caplog.clear()
    with client.reserve(fleet.call()) as usage:
        usage.amounts = {"prompt_tokens": 20}
    assert isinstance(usage.error, Refused) and "prompt_tokens" in caplog.text
    assert fleet.bill(server) == (COST + ESTIMATED_COST, COST + ESTIMATED_COST, 0)


def test_a_settle_that_is_given_up_is_logged_without_its_id(fleet, server, connect, caplog):
    client = connect(server.address, settle_timeout=0.3)
    with client.reserve(fleet.call()) as usage:
        usage.amounts = USED
        server.kill()
    assert usage.state is None and isinstance(usage.error, Unsettled)
    [error] = [own.getMessage() for own in caplog.records if own.levelname == "ERROR"]
    assert "given up" in error and "'output_tokens': 50" in error and usage.id not in caplog.text


def test_a_block_ends_while_its_settle_goes_on(fleet, server, connect):
    client = connect(server.address, timeout=1, settle_timeout=NEVER)
    with client.reserve(fleet.call(), NEVER) as usage:
        usage.amounts = USED
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
    assert usage.state is None
    server.process.send_signal(signal.SIGCONT)
    client.close()
    assert usage.state in ("settled", "already_settled")
    eventually(lambda: fleet.bill(server) == (COST, COST, 0))


def test_a_program_that_never_closes_its_client_settles_before_it_exits(fleet, server):
    program = f"""
import atexit
from penstock_client import Call, Client
client = Client({server.address!r}, when_away="closed", timeout=1, settle_timeout={NEVER})
call = Call("test", {{"postgres": {fleet.owner!r}}}, amounts={ESTIMATE})
with client.reserve(call, {NEVER}) as usage:
    usage.amounts = {USED}
    print("reserved", flush=True)
    input()
print("ended", flush=True)
atexit.register(lambda: print(usage.state))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        assert child.stdout.readline() == "reserved\n"
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        print(file=child.stdin, flush=True)
        ended = child.stdout.readline()
        server.process.send_signal(signal.SIGCONT)
        assert ended == "ended\n" and child.stdout.read() in ("settled\n", "already_settled\n")
    eventually(lambda: fleet.bill(server) == (0, COST, 0))


def test_a_settle_goes_on_when_its_task_is_cancelled(fleet, server, relay):
    async def cancel():
        settings = {"when_away": "closed", "timeout": NEVER, "settle_timeout": NEVER}
        async with AsyncClient(relay.address, **settings) as client:
            decision = await client.check(fleet.call(request_id="order-1"))
            relay.replies_to_lose = math.inf
            settling = asyncio.create_task(client.settle(decision))
            await asyncio.to_thread(eventually, lambda: relay.lost)
            settling.cancel()
            await asyncio.wait([settling])
            relay.replies_to_lose = 0
        return decision

    assert asyncio.run(cancel()).settle_state == "already_settled"


def test_a_settle_after_the_hold_still_corrects_the_cost(fleet, server, connect):
    client = connect(server.address)
    call = Call("test", {"brief": fleet.owner}, {"brief_slot": fleet.owner}, amounts=ESTIMATE)
    decision = client.check(call)
    eventually(lambda: server.status("brief_slot", fleet.owner)[0] == 0)
    assert client.settle(decision, Usage(amounts=USED))
    assert server.status("brief", fleet.owner)[0] == COST


def test_reserving_middleware_repeats_a_check_whose_reply_is_lost(fleet, server, relay):
    async def app(scope, receive, send):
        scope["penstock.usage"].amounts = USED

    async def request():
        async with AsyncClient(relay.address, when_away="open", timeout=NEVER) as client:
            limited = LimitMiddleware(app, client, lambda _: fleet.call(), reserve=True)
            await limited({"type": "http"}, None, None)

    relay.replies_to_lose = 1
    asyncio.run(request())
    assert (relay.lost, fleet.bill(server)) == (1, (COST, COST, 0))
