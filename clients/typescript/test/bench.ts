/**
 * Compares the time of a check through the client with that through a bare generated stub.
 * It takes the address of a server whose policy is clients/bench.yaml.
 */

import { credentials } from '@grpc/grpc-js';
import { Client } from 'penstock-client';

import { LimiterClient } from '../dist/limiter.js';

const ROUNDS = 100;
const CHECKS_IN_TURN = 200;

const stub = new LimiterClient(process.argv[2], credentials.createInsecure());
await using client = new Client({ addresses: process.argv[2], whenAway: 'closed' });
// As the middleware has one, which makes the client do the most.
const { signal } = new AbortController();

function bare(): Promise<{ allowed: boolean }> {
  const descriptors = [{ entries: [{ key: 'user', value: 'ada' }], refund: false }];
  const request = { domain: 'bench', descriptors, noWait: false, amounts: {}, forHttp: false, requestId: '' };
  return new Promise((resolve, reject) => stub.check(request, (error, answer) => (error ? reject(error) : resolve(answer))));
}

const full = () => client.check({ domain: 'bench', descriptors: [{ user: 'ada' }] }, { signal });

async function microsOf(check: () => Promise<{ allowed: boolean }>): Promise<number> {
  const started = performance.now();
  for (let done = 0; done < CHECKS_IN_TURN; done++) {
    if (!(await check()).allowed) throw new Error('a check was not allowed');
  }
  return ((performance.now() - started) * 1000) / CHECKS_IN_TURN;
}

const turns: number[][] = [];
for (let round = 0; round < ROUNDS; round++) {
  const [ofStub, ofClient] = [await microsOf(bare), await microsOf(full)];
  turns.push([ofStub, ofClient, ofClient / ofStub]);
}
const median = (column: number) => turns.map((turn) => turn[column]).toSorted((a, b) => a - b)[ROUNDS / 2];
console.log(`stub ${median(0).toFixed(0)} µs, client ${median(1).toFixed(0)} µs, ratio ${median(2).toFixed(2)}`);
stub.close();
