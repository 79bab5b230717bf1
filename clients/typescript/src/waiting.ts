/** How long to wait before another attempt, and whether there may be one. Times are in milliseconds. */

import { setTimeout as wait } from 'node:timers/promises';

const SHORTEST_MS = 50;
const LONGEST_JITTER_MS = 2000;
/** Node runs a longer timer at once. */
export const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** A random time, up to one that starts at `scale` and doubles with each earlier wait. */
export function jitter(scale: number, earlierWaits: number): number {
  return Math.random() * Math.min(Math.max(scale, SHORTEST_MS) * 2 ** earlierWaits, LONGEST_JITTER_MS);
}

/** For when nobody has said how long. */
export function backoff(earlierWaits: number): number {
  return SHORTEST_MS + jitter(2 * SHORTEST_MS, earlierWaits);
}

/** Rejects with the signal's reason. Without `ref`, the wait does not keep the process alive. */
export async function sleep(span: number, signal?: AbortSignal, ref = true): Promise<void> {
  for (let left = span; left > 0; left -= LONGEST_TIMER_MS) {
    await wait(Math.min(Math.ceil(left), LONGEST_TIMER_MS), undefined, { signal, ref }).catch(() => {});
    signal?.throwIfAborted();
  }
}

export function millisOf(duration: { seconds: number; nanos: number } | undefined): number {
  return duration ? duration.seconds * 1000 + duration.nanos / 1e6 : 0;
}

/**
 * A timeout that a blocked event loop cannot use up. It runs in two halves, so that a request which the block has
 * kept from leaving still has one of them. The loop then reads its sockets once more, in case the reply is there.
 */
export class AttemptTimer {
  hasExpired = false;
  #timer?: NodeJS.Timeout;

  constructor(span: number, expire: () => void) {
    const end = () => {
      if (!this.#timer) return;
      this.hasExpired = true;
      expire();
    };
    const half = Math.ceil(span / 2);
    this.#timer = setTimeout(() => (this.#timer = setTimeout(() => setImmediate(end), half)), half);
  }

  stop(): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
  }
}

/** What is left of a retry budget. */
export class Retries {
  #left: number;
  #countedAt = performance.now();

  constructor(private readonly budget: { burst: number; perSecond: number; perCall: number }) {
    this.#left = budget.burst;
  }

  countCall(): void {
    this.#add(this.budget.perCall);
  }

  /** False if none is left. */
  take(): boolean {
    return this.#add(-1);
  }

  #add(retries: number): boolean {
    const now = performance.now();
    const earned = ((now - this.#countedAt) / 1000) * this.budget.perSecond;
    const left = Math.min(this.#left + earned, this.budget.burst) + retries;
    if (left >= 0) [this.#left, this.#countedAt] = [left, now];
    return left >= 0;
  }
}
