"""Real servers. `tests/run` installs the package, and sets PENSTOCK and the other variables."""

import asyncio
import json
import os
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest

from penstock_client import AsyncClient, Client

# Longer than any test, so that no verdict depends on the machine's speed.
NEVER = 600

POLICY = """
domain: test
descriptors:
- { key: once, rate_limit: { algorithm: sliding_log, limit: 1, per: 1d } }
- { key: bucket, rate_limit: { algorithm: token_bucket, limit: 10, per: 1s } }
- { key: many, rate_limit: { algorithm: sliding_log, limit: 1000, per: 1d } }
- { key: shut, rate_limit: { algorithm: gcra, limit: 1, per: 1d, on_store_failure: closed } }
- key: queue
  rate_limit: { algorithm: leaky_bucket, limit: 1, per: 500ms, max_delay: 1m }
- { key: slow, rate_limit: { algorithm: leaky_bucket, limit: 1, per: 10m, max_delay: 1h } }
- { key: stream, rate_limit: { algorithm: concurrency, limit: 1, hold: 2s } }
- key: slots
  rate_limit: { algorithm: concurrency, limit: 9, hold: 1h, adaptive: { latency: 50m } }
- key: provider
  rate_limit: { algorithm: concurrency, limit: 9, hold: 1h, pausable: true }
- key: tokens
  rate_limit: { algorithm: sliding_log, limit: 1000, per: 1d, hold: 1h, cost: { output: 1 } }
"""


def eventually(look):
    deadline = time.monotonic() + 120
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, folder, flags, policy):
        (folder / "policy.yaml").write_text(policy)
        command = [os.environ["PENSTOCK"], "serve", "--config", folder / "policy.yaml", *flags]
        command += ["--grpc-addr=127.0.0.1:0", "--http-addr=127.0.0.1:0", "--admin-addr="]
        with open(folder / "log", "w") as log:
            self.process = subprocess.Popen([*command, "--log-format=json"], stderr=log)
        lines = (folder / "log").read_text
        [line] = eventually(lambda: [own for own in lines().split("\n")[:-1] if '"serving"' in own])
        self.address, self.http = json.loads(line)["grpc"], json.loads(line)["http"]

    def status(self, key, value="v"):
        """Of the key's limit, read without the client."""
        descriptor = {"entries": [{"key": key, "value": value}], "cost": 0}
        body = json.dumps({"domain": "test", "descriptors": [descriptor]}).encode()
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPHandler())
        with opener.open(f"http://{self.http}/v1/check", body) as reply:
            [limit] = json.load(reply)["limits"]
        return int(limit["used"]), int(limit["limit"])

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start_server(tmp_path_factory):
    servers = []

    def start(*flags, policy=POLICY):
        servers.append(Server(tmp_path_factory.mktemp("server"), flags, policy))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def server(start_server):
    return start_server()


class Awaited:
    """An AsyncClient whose methods are called as a Client's are."""

    def __init__(self, *arguments, **settings):
        self.client = AsyncClient(*arguments, **settings)
        self.loop = asyncio.new_event_loop()

    def __getattr__(self, name):
        return lambda *given: self.loop.run_until_complete(getattr(self.client, name)(*given))

    @contextmanager
    def reserve(self, *given):
        block = self.client.reserve(*given)
        reservation = self.loop.run_until_complete(block.__aenter__())
        try:
            yield reservation
        finally:
            self.loop.run_until_complete(block.__aexit__(None, None, None))


@pytest.fixture(params=[Client, Awaited])
def connect(request):
    clients = []

    def make(addresses, when_away="closed", timeout=NEVER, **settings):
        clients.append(request.param(addresses, when_away=when_away, timeout=timeout, **settings))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def three_replicas(start_server):
    redis = f"--redis=redis://127.0.0.1:{os.environ['REDIS_PORT']}"
    return [start_server(redis, f"--store-timeout={NEVER}s") for _ in range(3)]
