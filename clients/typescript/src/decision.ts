/** What Penstock answers, and the reservation that may come with it. */

import type { Check } from './check.js';
import { PenstockError } from './errors.js';
import type { CheckResponse } from './limiter.js';
import type { Settles, SettleState } from './settles.js';
import { settleOf, Usage } from './usage.js';
import { millisOf, sleep } from './waiting.js';

/** One limit, as the call left it. */
export interface LimitStatus {
  readonly name: string;
  /** Whether this limit alone would allow the call. */
  readonly allowed: boolean;
  readonly limit: number;
  /** Includes `credit`. */
  readonly remaining: number;
  /** A settle can take it past `limit`. */
  readonly used: number;
  readonly credit: number;
  /** Until the budget is full again. */
  readonly resetAfterMs: number;
  /** "share" or "pool" if a fair limit denies, "paused" or "no_price". */
  readonly shortage?: string;
}

/** `await using` settles its reservation however the block ends. */
export class Decision implements AsyncDisposable {
  readonly allowed: boolean;
  /** On a denial, until the same call would pass. Undefined if it never would, or Penstock is away. */
  readonly retryAfterMs?: number;
  /** Penstock gave no answer, so this is the one chosen by `whenAway`. */
  readonly away: boolean;
  /** Penstock answered without its store. */
  readonly degraded: boolean;
  /** Every limit that applied, shadows aside. */
  readonly limits: readonly LimitStatus[];
  /** How many times the check was tried. */
  readonly attempts: number;
  /** Fill it in as the work goes on. */
  readonly usage = new Usage();

  // These hold the reservation's id, so they are kept out of logs and JSON.
  readonly #answer?: CheckResponse;
  readonly #check: Check;
  readonly #settles: Settles;
  #renewals?: AbortController;
  #state?: SettleState;
  #isClosed = false;

  /** @internal */
  constructor(answer: CheckResponse | undefined, check: Check, settles: Settles) {
    this.#answer = answer;
    this.#check = check;
    this.#settles = settles;
    this.allowed = answer?.allowed ?? check.replicas.settings.isOpen;
    this.retryAfterMs = !this.allowed && answer?.retryAfter ? millisOf(answer.retryAfter) : undefined;
    this.away = !answer;
    this.degraded = answer?.degraded ?? false;
    this.attempts = check.attempts;
    this.limits = (answer?.limits ?? []).map(({ name, allowed, limit, remaining, used, credit, resetAfter, shortage }) => {
      const resetAfterMs = millisOf(resetAfter);
      return { name, allowed, limit, remaining, used, credit, resetAfterMs, shortage: shortage || undefined };
    });
  }

  /** Undefined if the call has no reservation. Whoever knows it can settle, so keep it out of logs. */
  get reservationId(): string | undefined {
    return this.#check.reservation || undefined;
  }

  /** Undefined until a replica has answered a settle. */
  get settleState(): SettleState | undefined {
    return this.#state;
  }

  /**
   * Settles with `usage`, and waits for the answer. After `Refused` or `Unsettled` the reservation is still
   * held, so you can correct `usage` and settle again.
   */
  async settle(): Promise<SettleState> {
    this.#state ??= this.allowed ? await this.#settles.settle(this.#check, this.#request()) : 'no_reservation';
    this.#renewals?.abort();
    return this.#state;
  }

  /**
   * Settles with `usage`, unless that has been done. It never rejects, and after one timeout it leaves the
   * settle to the background.
   */
  async close(): Promise<void> {
    if (!this.allowed || this.#isClosed || this.#state) return;
    this.#isClosed = true;
    this.#renewals?.abort();
    const ended = new AbortController();
    void this.#settles.close(this.#check, this.#request()).then((state) => {
      this.#state ??= state;
      ended.abort();
    });
    if (this.#check.mayBeOpen) await sleep(this.#check.replicas.settings.timeoutMs, ended.signal).catch(() => {});
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** @internal */
  get answer(): CheckResponse | undefined {
    return this.#answer;
  }

  /** @internal */
  get mayBeOpen(): boolean {
    return this.#check.mayBeOpen;
  }

  /** @internal Renews the reservation until it is settled. */
  renew(): void {
    this.#renewals = new AbortController();
    this.#check.keepOpen(this.#renewals.signal).catch(() => {});
  }

  /** @internal For a call whose work will never begin. */
  giveBack(): void {
    this.#isClosed = true;
    this.#renewals?.abort();
    this.#settles.giveBack(this.#check);
  }

  #request() {
    return settleOf(this.usage, (text) => this.#check.replicas.warn(text));
  }
}

/** `reserve` did not get its turn. */
export class Denied extends PenstockError {
  constructor(readonly decision: Decision) {
    const names = decision.limits.filter((limit) => !limit.allowed).map((limit) => limit.name);
    super(decision.away ? 'Penstock is away' : `denied by ${names.join(', ')}`);
  }
}
