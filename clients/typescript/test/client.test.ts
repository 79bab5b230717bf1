/**
 * What only the TypeScript client has. The rest is in clients/scenarios, whose policy the server has.
 * `tests/run` starts it, and sets PENSTOCK_GRPC_ADDR.
 */

import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type RequestListener } from 'node:http';
import { createServer as createHttp2Server, type IncomingHttpHeaders } from 'node:http2';
import { type AddressInfo, connect } from 'node:net';
import { test } from 'node:test';
import { setImmediate, setTimeout as sleep } from 'node:timers/promises';
import { inspect } from 'node:util';

import { type Call, Client, limit, usageOf } from 'penstock-client';

const settings = { addresses: process.env.PENSTOCK_GRPC_ADDR ?? '', whenAway: 'open', timeoutMs: 600_000 } as const;

function metered(): Call {
  const owner = randomUUID();
  return { domain: 'test', descriptors: [{ slots: owner }, [['postgres', owner]]], amounts: { output: 100 } };
}

async function used(client: Client, call: Call): Promise<number[]> {
  return (await client.check({ ...call, cost: 0 })).limits.map((limit) => limit.used);
}

await test('a block that throws settles with what it has used, and the decision never shows its id', async () => {
  await using client = new Client(settings);
  const call = metered();
  await assert.rejects(async () => {
    await using decision = await client.reserve(call);
    decision.usage.amounts.output = 6.5;
    assert.ok(!`${inspect(decision, { depth: null })} ${JSON.stringify(decision)}`.includes(String(decision.reservationId)));
    throw new RangeError();
  }, RangeError);
  assert.deepEqual(await used(client, call), [0, 7]);
});

await test('a figure that is no count is logged, and the rest is settled', async () => {
  const warnings: string[] = [];
  await using client = new Client({ ...settings, logger: { ...console, warn: (text) => warnings.push(text) } });
  const call = metered();
  const decision = await client.reserve(call);
  Object.assign(decision.usage, { cost: Number.NaN, amounts: { output: 7, cached: undefined } });
  assert.equal(await decision.settle(), 'settled');
  assert.deepEqual([await used(client, call), warnings], [[0, 7], ["the usage's cost is no count, so its estimate stays"]]);
});

await test('a call that cannot be sent is an error, and is not taken for an outage', async () => {
  await using client = new Client(settings);
  const mistakes = [
    { descriptors: [{ once: undefined }] },
    { descriptors: [{ once: ['a', 'b'] }] },
    { descriptors: [['once', 'ab']] },
    { descriptors: [{}] },
    { descriptors: [{ once: 'a', 1: 'b' }] },
    { cost: -1 },
    { amounts: { output: Number.NaN } },
    { requestId: '' },
  ];
  for (const mistake of mistakes) await assert.rejects(client.check({ ...metered(), ...mistake } as Call), TypeError);
  assert.throws(() => new Client({ ...settings, timeoutMs: 0.5 }), TypeError);
});

await test('a value with half a surrogate pair is still limited', async () => {
  await using client = new Client(settings);
  const call = { domain: 'test', descriptors: [{ once: `${randomUUID()}\ud800` }] };
  assert.deepEqual([(await client.check(call)).away, (await client.check(call)).allowed], [false, false]);
});

await test('a signal that has aborted sends nothing, and one that aborts a wait ends it', async () => {
  await using client = new Client(settings);
  const call = { domain: 'test', descriptors: [{ once: randomUUID() }] };
  await assert.rejects(client.check(call, { signal: AbortSignal.abort() }), { name: 'AbortError' });
  assert.ok((await client.check(call)).allowed);
  const controller = new AbortController();
  setTimeout(() => controller.abort(), 50);
  await assert.rejects(client.acquire(call, { patienceMs: Infinity, signal: controller.signal }), { name: 'AbortError' });
});

async function awaitUsed(client: Client, call: Call, expected: number[]): Promise<void> {
  const deadline = performance.now() + 120_000;
  while (String(await used(client, call)) !== String(expected)) assert.ok(performance.now() < deadline, `never ${expected}`);
}

/** Sends some requests in a row on one connection. */
async function pipeline(count: number, listener: RequestListener) {
  const server = createServer(listener).listen(0, '127.0.0.1').unref();
  await once(server, 'listening');
  const socket = connect((server.address() as AddressInfo).port, '127.0.0.1').resume();
  socket.write('GET / HTTP/1.1\r\nHost: a\r\n\r\n'.repeat(count));
  return socket;
}

await test('pipelined requests free their slots when the connection ends, even with their headers sent', async () => {
  await using client = new Client(settings);
  const calls = [metered(), metered(), metered()];
  const left = [...calls];
  const [outer, inner] = [limit(client, () => left.shift()), limit(client, () => ({ domain: 'test', descriptors: [new Map([['once', randomUUID()]])] }))];
  let served = 0;
  const socket = await pipeline(calls.length, (request, response) => {
    response.flushHeaders();
    outer(request, response, () =>
      inner(request, response, (error) => {
        assert.equal(error, undefined);
        usageOf(request).amounts.output = 7;
        if (++served === calls.length) socket.destroy();
      }),
    );
  });
  for (const call of calls) await awaitUsed(client, call, [0, 7]);
});

await test('a description that fails with no reason does not let its request through', async () => {
  await using client = new Client(settings);
  const middleware = limit(client, () => Promise.reject());
  const error = await new Promise((next) => {
    void pipeline(1, (request, response) =>
      middleware(request, response, (given) => {
        response.destroy();
        next(given);
      }),
    );
  });
  assert.ok(error instanceof Error);
});

await test('neither closing the client nor a blocked event loop admits a call on a spent budget', async () => {
  await using client = new Client(settings);
  const call = { domain: 'test', descriptors: [{ once: randomUUID() }] };
  await client.check(call);
  await client.close();
  const [decision] = await Promise.all([client.check(call), client.close()]);
  assert.deepEqual([decision.allowed, decision.away], [false, false]);

  // The timeout doubles until the machine can answer within it.
  for (let timeoutMs = 200; ; timeoutMs *= 2) {
    await using hurried = new Client({ ...settings, timeoutMs });
    const checking = hurried.check(call);
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, timeoutMs + 100);
    const { allowed, attempts } = await checking;
    assert.equal(attempts, 2);
    if (!allowed) break;
  }
});

function block(spanMs: number): void {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, spanMs);
}

await test('checks that are under way while the event loop is blocked still get their answers', async () => {
  const call = { domain: 'test', descriptors: [{ once: randomUUID() }], cost: 2 };
  // The timeout doubles until the machine can answer within it.
  for (let timeoutMs = 100; ; timeoutMs *= 2) {
    assert.ok(timeoutMs < 60_000);
    await using client = new Client({ ...settings, timeoutMs });
    await client.check(call);
    const sent = Array.from({ length: 5 }, () => client.check(call));
    await setImmediate();
    const unsent = Array.from({ length: 5 }, () => client.check(call));
    block(timeoutMs + 100);
    if ((await Promise.all([...sent, ...unsent])).every(({ allowed, away }) => !allowed && !away)) break;
  }
});

await test('timeouts during a blocked event loop open no breaker, and use up no attempts at first', async () => {
  const timeoutMs = 20;
  const seen: IncomingHttpHeaders[] = [];
  // It never answers, and it shares this event loop.
  const silent = createHttp2Server().listen(0, '127.0.0.1').unref();
  silent.on('stream', (stream, headers) => seen.push(headers) && stream.on('error', () => {}));
  await once(silent, 'listening');
  const warnings: string[] = [];
  const logger = { ...console, warn: (text: string) => warnings.push(text) };
  const addresses = `127.0.0.1:${(silent.address() as AddressInfo).port}`;
  await using client = new Client({ addresses, whenAway: 'closed', timeoutMs, logger });

  /** Blocks the loop between any two turns of it, until the check has ended. */
  async function attemptsOf(call: Call): Promise<number> {
    const checking = client.check(call);
    do block(timeoutMs + 60);
    while (!(await Promise.race([checking, sleep(0)])));
    return (await checking).attempts;
  }
  const call = { domain: 'test', descriptors: [{ once: 'a' }] };
  for (let checks = 0; !seen.some((headers) => headers['grpc-timeout'] === `${timeoutMs}m`); checks++) {
    assert.ok(checks < 1000 && (await attemptsOf(call)) > 0);
  }
  assert.equal(await attemptsOf({ ...call, requestId: randomUUID() }), 6);
  assert.deepEqual(warnings, ["an attempt timed out while this process's event loop was blocked"]);
});

await test('a logger that throws or rejects breaks no call and keeps no slot', async () => {
  const logged = new Set<string>();
  const logger = {
    ...console,
    warn() {
      logged.add('warn');
      throw new RangeError();
    },
    async error() {
      logged.add('error');
      throw new RangeError();
    },
  };
  await using client = new Client({ ...settings, logger });
  const call = metered();
  const decision = await client.reserve({ ...call, descriptors: [...call.descriptors, { unmatched: 'a' }] });
  Object.assign(decision.usage, { cost: Number.NaN, amounts: { unpriced: 7 } });
  await decision.close();
  assert.deepEqual([await used(client, call), [...logged]], [[0, 100], ['warn', 'error']]);
});
