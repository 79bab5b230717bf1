/** The addresses that a client calls in turn, each behind a circuit breaker. */

import { Client, connectivityState, Metadata, type MethodDefinition, type ServiceError, status } from '@grpc/grpc-js';

import type { Complete } from './settings.js';
import { AttemptTimer } from './waiting.js';

const STORE_FAILED = 'penstock-store-failed';
const FAILURES_TO_OPEN = 3;
/** An open breaker lets one attempt through in each such span. */
const REST_MS = 1000;
const REFUSALS = [status.INVALID_ARGUMENT, status.PERMISSION_DENIED, status.RESOURCE_EXHAUSTED];
/** gRPC has no code for a call that never left. One that it words otherwise counts as in doubt. */
const NOT_SENT = /^(No connection established|Name resolution failed|No addresses resolved)|Waiting for (LB pick|name resolution)/i;
/** A deadline that is noticed this late shows that the event loop was blocked. */
const STALL_MS = 50;
const STALLED = "an attempt timed out while this process's event loop was blocked";
const WARNING_INTERVAL_MS = 60_000;
const MOST_WARNINGS = 64;

export class Failure {
  constructor(
    /**
     * `notSent` surely did not leave this process. After `inDoubt`, Penstock may have acted on it. After
     * `storeFailed`, the replica gives back what a check has charged, and goes on trying a settle.
     */
    readonly kind: 'notSent' | 'inDoubt' | 'storeFailed' | 'refused',
    readonly cause: string,
    /** It timed out while this process's event loop was blocked. */
    readonly wasStalled = false,
  ) {}
}

interface Connection {
  readonly client: Client;
  attempts: number;
}

interface Replica {
  readonly address: string;
  connection?: Connection;
  failures: number;
  restsUntil: number;
}

export class Replicas {
  readonly #all: Replica[];
  readonly #metadata = new Metadata();
  /** For an attempt whose deadline gRPC does not know. It still tells the server. */
  readonly #metadataWithTimeout: Metadata;
  #turn: number;
  #warnings = { given: new Set<string>(), since: -Infinity };

  constructor(readonly settings: Complete) {
    this.#all = settings.addresses.map((address) => ({ address, failures: 0, restsUntil: 0 }));
    this.#turn = Math.floor(Math.random() * this.count);
    if (settings.token) this.#metadata.set('authorization', `Bearer ${settings.token}`);
    this.#metadataWithTimeout = this.#metadata.clone();
    // The header has room for eight digits.
    this.#metadataWithTimeout.set('grpc-timeout', `${Math.min(Math.ceil(settings.timeoutMs), 99_999_999)}m`);
  }

  get count(): number {
    return this.#all.length;
  }

  nextTurn(): number {
    return (this.#turn = (this.#turn + 1) % this.count);
  }

  /** The first from this position on whose breaker lets an attempt through. */
  choose(from: number): number | undefined {
    for (let step = 0; step < this.count; step++) {
      const at = (from + step) % this.count;
      const replica = this.#all[at];
      if (replica.failures < FAILURES_TO_OPEN) return at;
      if (replica.restsUntil <= performance.now()) {
        replica.restsUntil = performance.now() + REST_MS;
        return at;
      }
    }
    return undefined;
  }

  areAllAway(): boolean {
    return this.#all.every((replica) => replica.failures >= FAILURES_TO_OPEN);
  }

  /** Makes one attempt, and tells the replica's breaker how it went. */
  send<Request, Reply>(
    at: number,
    method: MethodDefinition<Request, Reply>,
    request: Request,
    signal?: AbortSignal,
  ): Promise<Reply | Failure> {
    const [replica, { channel, timeoutMs }] = [this.#all[at], this.settings];
    replica.connection ??= { client: new Client(`dns:${replica.address}`, channel.credentials, channel.options), attempts: 0 };
    const { connection } = replica;
    connection.attempts++;
    return new Promise((resolve) => {
      const { path, requestSerialize, responseDeserialize } = method;
      const deadline = Date.now() + timeoutMs;
      const cancel = () => call.cancel();
      // Until there is a connection, gRPC keeps the deadline, since only it can tell whether the attempt has left.
      const isReady = connection.client.getChannel().getConnectivityState(false) === connectivityState.READY;
      const timer = isReady ? new AttemptTimer(timeoutMs, cancel) : undefined;
      const [metadata, options] = timer ? [this.#metadataWithTimeout, {}] : [this.#metadata, { deadline }];
      const end = (error: ServiceError | null, reply?: Reply) => {
        timer?.stop();
        signal?.removeEventListener('abort', cancel);
        if (--connection.attempts === 0 && replica.connection !== connection) connection.client.close();
        const isLate = error !== null && Date.now() > deadline + STALL_MS;
        const failure = error && (timer?.hasExpired ? new Failure('inDoubt', 'no answer in time', isLate) : failureOf(error, isLate));
        resolve(failure ?? (reply as Reply));
        if (!signal?.aborted) this.#note(replica, failure);
      };
      const call = connection.client.makeUnaryRequest(path, requestSerialize, responseDeserialize, request, metadata, options, end);
      signal?.addEventListener('abort', cancel);
    });
  }

  /** For a warning that every call could cause. It is given once a minute at most. */
  warn(text: string): void {
    if (performance.now() >= this.#warnings.since + WARNING_INTERVAL_MS) {
      this.#warnings = { given: new Set(), since: performance.now() };
    }
    const { given } = this.#warnings;
    if (given.has(text) || given.size >= MOST_WARNINGS) return;
    given.add(text);
    this.settings.logger.warn(text);
  }

  /** Attempts that are under way keep their connection until they end, and a later one connects again. */
  disconnect(): void {
    for (const replica of this.#all) {
      if (replica.connection?.attempts === 0) replica.connection.client.close();
      replica.connection = undefined;
    }
  }

  #note(replica: Replica, failure: Failure | null): void {
    const { logger } = this.settings;
    if (failure?.wasStalled) return this.warn(STALLED);
    if (failure?.kind === 'notSent' || failure?.kind === 'inDoubt') {
      replica.restsUntil = performance.now() + REST_MS;
      if (++replica.failures === 1) logger.warn(`Penstock at ${replica.address} gives no answer: ${failure.cause}`);
      return;
    }
    // A failed store counts as an answer. An open breaker would switch off the limits that are still enforced.
    if (failure?.kind === 'storeFailed') this.warn(`Penstock's store has failed: ${failure.cause}`);
    if (replica.failures > 0) logger.info(`Penstock at ${replica.address} is back`);
    replica.failures = 0;
  }
}

function failureOf({ code, details, metadata }: ServiceError, isLate: boolean): Failure {
  if (REFUSALS.includes(code)) return new Failure('refused', details);
  if (metadata.get(STORE_FAILED).length > 0) return new Failure('storeFailed', details);
  return new Failure(NOT_SENT.test(details) ? 'notSent' : 'inDoubt', details, isLate && code === status.DEADLINE_EXCEEDED);
}
