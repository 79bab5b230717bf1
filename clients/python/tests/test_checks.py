"""Checks, retries and outages, on both clients."""

import asyncio
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import NEVER, eventually

from penstock_client import AsyncClient, Call, Client, Refused, RetryBudget, Tls, Unsettled, Usage


def call(key, **settings):
    return Call("test", {key: "v"}, **settings)


def test_acquire_gives_up_at_once_on_what_cannot_pass_in_time(server, connect):
    client = connect(server.address)
    assert client.check(call("once"))
    late = client.acquire(call("once"), NEVER)
    assert (late.allowed, late.attempts, late.limits[0].name) == (False, 1, "once")
    assert late.retry_after > NEVER
    never = client.acquire(call("bucket", cost=11), float("inf"))
    assert (never.allowed, never.attempts, never.retry_after) == (False, 1, None)
    with pytest.raises(Refused, match="descriptors"):
        client.check(Call("test"))
    with pytest.raises(ValueError, match="HOST:PORT"):
        connect("http://penstock:8081")
    with pytest.raises(ValueError, match="above 0"):
        connect(server.address, timeout=0)
    with pytest.raises(ValueError, match="settle_timeout"):
        connect(server.address, settle_timeout=float("inf"))


def test_a_check_waits_for_its_turn_in_a_queue(server, connect):
    client, started = connect(server.address), time.monotonic()
    assert client.check(call("queue")) and client.check(call("queue"))
    assert time.monotonic() - started >= 0.49


async def fifty_tasks(address):
    async with AsyncClient(address, when_away="closed", timeout=NEVER) as client:
        return await asyncio.gather(*(client.acquire(call("bucket"), NEVER) for _ in range(50)))


def fifty_threads(address):
    with (
        Client(address, when_away="closed", timeout=NEVER) as client,
        ThreadPoolExecutor(50) as pool,
    ):
        return list(pool.map(lambda _: client.acquire(call("bucket"), NEVER), range(50)))


@pytest.mark.parametrize(
    "crowd", [fifty_threads, lambda address: asyncio.run(fifty_tasks(address))]
)
def test_fifty_callers_get_through_ten_a_second_with_few_attempts(server, crowd):
    started = time.monotonic()
    decisions = crowd(server.address)
    attempts, took = sum(own.attempts for own in decisions), time.monotonic() - started
    print(f"{attempts} attempts in {took:.1f} s")
    assert all(decisions) and attempts < 200
    assert "STRICT" not in os.environ or (attempts < 150 and took < 7)


@pytest.mark.parametrize("when_away", ["open", "closed"])
def test_without_a_server_calls_get_the_chosen_answer_and_few_are_tried(
    start_server, connect, when_away, caplog
):
    servers = [start_server(), start_server()]
    for server in servers:
        server.kill()
    client = connect([own.address for own in servers], when_away, retry_budget=RetryBudget(2, 0, 0))
    started = time.monotonic()
    decisions = [
        client.acquire(call("many"), 0 if number < 10 else NEVER) for number in range(1000)
    ]
    attempts, took = [own.attempts for own in decisions], time.monotonic() - started
    print(f"{sum(attempts)} attempts for 1,000 calls in {took:.2f} s")
    assert {(own.allowed, own.away) for own in decisions} == {(when_away == "open", True)}
    assert attempts[:4] == [2, 2, 1, 1] and sum(attempts) <= 6 + 2 * int(took)
    assert caplog.text.count("gives no answer") == 2


def test_a_closed_client_backs_off_until_its_breaker_opens(server, connect):
    server.kill()
    decision = connect(server.address).acquire(call("many"), NEVER)
    assert (decision.allowed, decision.away, decision.attempts) == (False, True, 3)


def test_a_failed_store_opens_no_breaker(start_server, connect, caplog):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        redis = f"--redis=redis://127.0.0.1:{refusing.getsockname()[1]}"
        client = connect(start_server(redis, "--on-store-failure=error").address, "open")
        decisions = [client.check(call("many")) for _ in range(5)]
        assert {(own.allowed, own.away, own.attempts) for own in decisions} == {(True, True, 1)}
        assert not client.check(call("shut"))
    [warning] = caplog.messages
    assert "store has failed" in warning


def test_a_check_that_was_not_sent_goes_to_another_replica(start_server, connect):
    gone, there = start_server(), start_server()
    gone.kill()
    client = connect([gone.address, there.address])
    assert all(client.check(call("many")) for _ in range(10))
    assert there.status("many") == (10, 1000)


def test_a_check_that_may_have_been_charged_is_not_sent_again_and_a_settle_is(server, connect):
    client = connect(server.address, timeout=1, settle_timeout=NEVER)
    reserved = eventually(lambda: client.check(call("tokens", amounts={"output": 100})))
    before, _ = server.status("tokens")
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    unanswered = client.acquire(call("many"), NEVER)
    assert (unanswered.away, unanswered.attempts) == (True, 1)

    threading.Timer(1.5, server.process.send_signal, [signal.SIGCONT]).start()
    client.settle(reserved, Usage(amounts={"output": 7}))
    eventually(lambda: server.status("tokens")[0] == before - 93)
    server.kill()
    with pytest.raises(Unsettled):
        connect(server.address, settle_timeout=0.2).settle(reserved)


def test_it_speaks_mutual_tls_and_warns_once_of_a_call_that_matches_no_rule(
    start_server, connect, caplog
):
    files = os.environ
    server = start_server(
        f"--tls-cert-file={files['SERVER_CERT']}",
        f"--tls-key-file={files['SERVER_KEY']}",
        f"--tls-client-ca-file={files['CA']}",
    )
    client = connect(
        server.address, tls=Tls(files["CA"], files["CLIENT_CERT"], files["CLIENT_KEY"])
    )
    mistyped = Call("tset", {"many": "secret"})
    assert all(map(client.check, [call("many"), call("other"), mistyped, mistyped]))
    [_, warning] = caplog.messages
    assert "match no rule of the domain 'tset'" in warning and "secret" not in warning
    assert connect(server.address).check(call("many")).away


def test_it_sends_a_token_and_does_not_take_a_refusal_for_an_outage(
    start_server, connect, tmp_path
):
    (tmp_path / "token").write_text("secret\n")
    (tmp_path / "callers").write_text("- { token_file: token, domains: [test], may: [check] }")
    server = start_server(f"--callers-file={tmp_path / 'callers'}")
    decision = connect(server.address, token="secret\n").check(call("many"))
    assert decision and not decision.away
    with pytest.raises(Refused, match="an unknown token"):
        connect(server.address, token="guess").check(call("many"))
    with pytest.raises(ValueError, match="one line"):
        Client(server.address, when_away="open", token="one\ntwo")
