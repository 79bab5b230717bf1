/** Takes the steps of clients/scenarios with the TypeScript client. */

import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import type { AddressInfo } from 'node:net';
import { createInterface } from 'node:readline';

import express, { type Request } from 'express';
import { type Call, Client, type Decision, Denied, limit, Refused, Unsettled, usageOf } from 'penstock-client';

interface Step {
  step: string;
  to: string[];
  when_away: 'open' | 'closed';
  timeout: number;
  settle_timeout: number;
  retries?: number;
  token?: string;
  tls?: Record<'ca' | 'cert' | 'key', string>;
  domain: string;
  value: string;
  call: { key: string; cost: number }[];
  amounts?: Record<string, number>;
  request_id?: string;
  patience: number;
  callers: number;
  cost?: number;
  overloaded?: boolean;
  status?: number;
  retry_after?: string;
  reserve?: boolean;
  inner?: string[];
}

let client: Client;
const held: Decision[] = [];
let started: { controller: AbortController; ending: Promise<unknown> };

function callOf({ domain, value, call, amounts, request_id }: Step): Call {
  const descriptors = call.map(({ key, cost }) => ({ entries: { [key]: value }, cost }));
  return { domain, descriptors, amounts, requestId: request_id };
}

function shown({ allowed, away, attempts, retryAfterMs, limits, reservationId }: Decision) {
  const retry_after = retryAfterMs === undefined ? null : retryAfterMs / 1000;
  return { allowed, away, attempts, retry_after, used: limits.map((own) => own.used), id: reservationId };
}

const acquire = (given: Step) => client.acquire(callOf(given), { patienceMs: given.patience * 1000 });

const steps: Record<string, (given: Step) => unknown> = {
  connect({ to, when_away, timeout, settle_timeout, retries, token, tls }) {
    client = new Client({
      addresses: to,
      whenAway: when_away,
      timeoutMs: timeout * 1000,
      settleTimeoutMs: settle_timeout * 1000,
      retryBudget: retries === undefined ? undefined : { burst: retries, perSecond: 0, perCall: 0 },
      tls: tls && { ca: readFileSync(tls.ca), cert: readFileSync(tls.cert), key: readFileSync(tls.key) },
      token,
      logger: new console.Console(process.stderr),
    });
  },
  check: async (given) => shown(await client.check(callOf(given))),
  acquire: async (given) => shown(await acquire(given)),
  async reserve(given) {
    const decision = await client.reserve(callOf(given), { patienceMs: given.patience * 1000 });
    held.push(decision);
    return shown(decision);
  },
  async crowd(given) {
    const all = await Promise.all(Array.from({ length: given.callers }, () => acquire(given)));
    return { allowed: all.filter((own) => own.allowed).length, attempts: all.reduce((sum, own) => sum + own.attempts, 0) };
  },
  use({ cost, amounts = {}, overloaded = false, status, retry_after = '' }) {
    for (const { usage } of held) {
      Object.assign(usage, { cost, amounts, overloaded });
      if (status) usage.recordResponse(status, new Headers({ 'Retry-After': retry_after }));
    }
  },
  settle: async () => ({ state: await held.at(-1)?.settle() }),
  async end() {
    for (const decision of held.splice(0)) await decision[Symbol.asyncDispose]();
  },
  flush: () => client.close(),
  start(given) {
    const controller = new AbortController();
    started = { controller, ending: client.reserve(callOf(given), { signal: controller.signal }).catch((reason) => reason) };
  },
  async cancel() {
    started.controller.abort('enough');
    return (await started.ending) === 'enough' ? {} : { error: 'it was not cancelled' };
  },
  async serve({ value, reserve, inner = [], request_id }) {
    const describe = ({ params }: Request<{ key: string; action: string }>) =>
      params.key === 'free'
        ? undefined
        : { domain: 'test', descriptors: [{ [params.key]: value }], amounts: { output: 100 }, requestId: request_id };
    const inside = inner.map((key) => limit(client, () => ({ domain: 'test', descriptors: [{ [key]: value }] })));
    const app = express().get('/:key/:action', limit(client, describe, { reserve }), ...inside, (request, response) => {
      const { action } = request.params;
      if (action === 'usage') usageOf(request).amounts.output = 7;
      if (Number(action)) response.writeHead(Number(action), { 'Retry-After': '500' });
      if (action === 'stream') response.write('more');
      else response.end();
    });
    const server = app.listen(0, '127.0.0.1');
    await once(server, 'listening');
    return { address: `127.0.0.1:${(server.address() as AddressInfo).port}` };
  },
};

async function answer(given: Step): Promise<unknown> {
  try {
    return (await steps[given.step](given)) ?? {};
  } catch (error) {
    if (error instanceof Denied) return shown(error.decision);
    if (error instanceof Refused) return { error: 'refused' };
    if (error instanceof Unsettled) return { error: 'unsettled' };
    if (error instanceof TypeError) return { error: 'settings' };
    throw error;
  }
}

for await (const line of createInterface(process.stdin)) console.log(JSON.stringify(await answer(JSON.parse(line))));
