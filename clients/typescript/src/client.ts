/** Checks, and waiting for a turn. */

import { randomUUID } from 'node:crypto';

import { type Call, requestOf } from './call.js';
import { Check, type Outcome } from './check.js';
import { Decision, Denied } from './decision.js';
import { Refused } from './errors.js';
import type { CheckResponse } from './limiter.js';
import { Failure, Replicas } from './replicas.js';
import { complete, type Settings } from './settings.js';
import { Settles } from './settles.js';
import { backoff, jitter, millisOf, Retries, sleep } from './waiting.js';

/** A check with a request id may lose this many replies, even if its caller does not wait for a turn. */
const ATTEMPTS_IN_DOUBT = 3;

export interface WaitOptions {
  /** How long to wait for a turn. The default is 0. */
  readonly patienceMs?: number;
  /** Rejects the call with the signal's reason, and refunds its estimate. It has no effect once there is a decision. */
  readonly signal?: AbortSignal;
}

/** @internal */
export interface Asking extends WaitOptions {
  readonly needsId?: boolean;
  readonly renews?: boolean;
  readonly forHttp?: boolean;
}

/** It connects at the first call, so Penstock need not be up. */
export class Client implements AsyncDisposable {
  readonly #replicas: Replicas;
  readonly #retries: Retries;
  readonly #settles = new Settles();

  constructor(settings: Settings) {
    this.#replicas = new Replicas(complete(settings));
    this.#retries = new Retries(this.#replicas.settings.retryBudget);
  }

  /** Asks once. If a leaky bucket admits the call, this resolves when its turn has come. */
  check(call: Call, { signal }: Pick<WaitOptions, 'signal'> = {}): Promise<Decision> {
    return this.decide(call, { signal });
  }

  /** Asks until the call is allowed. It gives the denial as soon as waiting would outlast `patienceMs`. */
  acquire(call: Call, options: WaitOptions & { readonly patienceMs: number }): Promise<Decision> {
    return this.decide(call, options);
  }

  /**
   * Acquires, or rejects with `Denied`. The reservation renews itself until the decision is closed, so take it
   * with `await using`. The check has a request id, so it is repeated if its reply is lost, and charged once.
   */
  async reserve(call: Call, options: WaitOptions = {}): Promise<Decision> {
    const decision = await this.decide(call, { ...options, needsId: true, renews: true });
    if (!decision.allowed) throw new Denied(decision);
    return decision;
  }

  /** Waits for the settles that are on their way, and then disconnects. A later call connects again. */
  async close(): Promise<void> {
    await this.#settles.flush();
    this.#replicas.disconnect();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** @internal */
  async decide(call: Call, { patienceMs = 0, signal, needsId, renews, forHttp = false }: Asking): Promise<Decision> {
    if (!(patienceMs >= 0)) throw new TypeError('patienceMs must be a number from 0 up');
    signal?.throwIfAborted();
    const request = requestOf(call);
    const check = new Check(this.#replicas, request, request.requestId !== '');
    request.forHttp = forHttp;
    if (needsId) request.requestId ||= randomUUID();

    const outcome = await this.#askUntil(check, patienceMs, signal);
    const answer = outcome instanceof Failure ? undefined : outcome;
    const decision = new Decision(answer, check, this.#settles);
    const isRefused = outcome instanceof Failure && outcome.kind === 'refused';
    if (isRefused || !decision.allowed) decision.giveBack();
    else if (renews && check.mayBeOpen) decision.renew();
    if (isRefused) throw new Refused(outcome.cause);
    if (answer) this.#warnOfUnmatched(check, answer);

    const delay = millisOf(answer?.delay);
    if (delay > 0) {
      await sleep(delay, signal).catch((reason: unknown) => {
        decision.giveBack();
        throw reason;
      });
    }
    return decision;
  }

  async #askUntil(check: Check, patienceMs: number, signal?: AbortSignal): Promise<Outcome> {
    const deadline = performance.now() + patienceMs;
    this.#retries.countCall();
    for (let waits = 0; ; ) {
      const outcome = await this.#ask(check, signal);
      let wait = this.#waitAfter(check, outcome, waits);
      // With no retries left it waits on, and sends nothing.
      do {
        const left = deadline - performance.now();
        if (!wait || left <= wait.least) return outcome;
        const span = wait.least + Math.min(wait.spread, (left - wait.least) * (1 - Math.random()));
        await sleep(span, signal).catch((reason: unknown) => {
          this.#settles.giveBack(check);
          throw reason;
        });
        wait = { least: backoff(++waits), spread: 0 };
      } while (!this.#retries.take());
    }
  }

  /** Goes from one replica to the next, for as long as that cannot charge the call twice. */
  async #ask(check: Check, signal?: AbortSignal): Promise<Outcome> {
    const inDoubt = check.request.requestId ? ATTEMPTS_IN_DOUBT : 1;
    const left = { notSent: this.#replicas.count, inDoubt, storeFailed: 1, refused: 1 };
    let from = this.#replicas.nextTurn();
    let last: Failure | undefined;
    let stallsLeft = inDoubt;
    while (!last || left[last.kind] > 0) {
      const at = this.#replicas.choose(from);
      if (at === undefined || (last && !this.#retries.take())) break;
      const outcome = await (signal ? this.#attemptUntil(signal, check, at) : check.attempt(at));
      if (!(outcome instanceof Failure)) return outcome;
      [from, last] = [at + 1, outcome];
      // A few attempts that this process was too busy for do not count, if the check is safe to repeat.
      if (last.wasStalled && stallsLeft > 0 && (last.kind === 'notSent' || check.request.requestId)) stallsLeft--;
      else left[last.kind]--;
    }
    return last ?? new Failure('notSent', 'no replica can be reached');
  }

  /**
   * The attempt outlasts the signal, since its answer may be on its way, and is then given back. One with the
   * caller's own id is cancelled, which makes the server undo it.
   */
  #attemptUntil(signal: AbortSignal, check: Check, at: number): Promise<Outcome> {
    return new Promise((resolve, reject) => {
      const sending = signal.aborted ? undefined : check.attempt(at, check.hasCallersId ? signal : undefined);
      const leave = () => {
        this.#settles.giveBack(check, sending);
        reject(signal.reason);
      };
      if (!sending) return leave();
      signal.addEventListener('abort', leave);
      sending.then((outcome) => {
        signal.removeEventListener('abort', leave);
        resolve(outcome);
      }, reject);
    });
  }

  /** The least wait before asking again, and jitter to add to it. Undefined if the outcome is final. */
  #waitAfter(check: Check, outcome: Outcome, waits: number): { least: number; spread: number } | undefined {
    if (!(outcome instanceof Failure)) {
      if (outcome.allowed || !outcome.retryAfter) return undefined;
      // A crowd that is spread much wider than this would leave the budget idle.
      const denying = outcome.limits.filter((limit) => !limit.allowed);
      const untilFull = Math.max(0, ...denying.map((limit) => millisOf(limit.resetAfter)));
      return { least: millisOf(outcome.retryAfter), spread: jitter(2 * untilFull, waits) };
    }
    const mayPass = check.isInDoubt
      ? outcome.kind !== 'refused' && !check.isTooOldToRepeat
      : outcome.kind === 'notSent' && !this.#replicas.settings.isOpen && !this.#replicas.areAllAway();
    return mayPass ? { least: backoff(waits), spread: 0 } : undefined;
  }

  #warnOfUnmatched({ request }: Check, answer: CheckResponse): void {
    for (const position of answer.unmatched) {
      // Values may be secrets.
      const keys = JSON.stringify(request.descriptors[position]?.entries.map((entry) => entry.key));
      const domain = JSON.stringify(request.domain);
      this.#replicas.warn(
        `the keys ${keys} match no rule of the domain ${domain}, so nothing limits them: \`penstock explain\` says why`,
      );
    }
  }
}
