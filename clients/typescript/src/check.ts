/** What a client knows of one call, from its first attempt until it is settled. */

import { type CheckRequest, type CheckResponse, LimiterService } from './limiter.js';
import { Failure, type Replicas } from './replicas.js';
import { AttemptTimer, backoff, LONGEST_TIMER_MS, millisOf, sleep } from './waiting.js';

/** The server remembers a request id for at least this long. A later repeat could be charged again. */
const REQUEST_ID_LIFE_MS = 600_000;
/** So that two renewals in a row may fail. */
const RENEWALS_PER_HOLD = 4;
/** For a server that does not say. */
const USUAL_HOLD_MS = 4000;
const NOT_RENEWED = 'a replica did not renew an open reservation, so its slots may have been freed';

export type Outcome = CheckResponse | Failure;

export class Check {
  attempts = 0;
  /** The one that was asked last. */
  replica = 0;
  reservation = '';
  /** A settle may have closed the reservation, so a renewal that fails is no surprise. */
  isSettling = false;
  #holdMs = 0;
  /** When the first reply was lost, while it is unknown whether that attempt was charged. */
  #lostAt?: number;

  constructor(
    readonly replicas: Replicas,
    readonly request: CheckRequest,
    /** Whoever chose the request id may repeat the check, and must then find its reservation open. */
    readonly hasCallersId: boolean,
  ) {}

  /** An attempt may have been charged, and repeating it would tell. */
  get isInDoubt(): boolean {
    return this.#lostAt !== undefined;
  }

  get isTooOldToRepeat(): boolean {
    return performance.now() >= (this.#lostAt ?? Infinity) + REQUEST_ID_LIFE_MS;
  }

  get mayBeOpen(): boolean {
    return this.isInDoubt || this.reservation !== '';
  }

  /** Sends the check once, and notes what that shows. */
  async attempt(at: number, signal?: AbortSignal): Promise<Outcome> {
    this.attempts++;
    this.replica = at;
    const outcome = await this.replicas.send(at, LimiterService.check, this.request, signal);
    if (outcome instanceof Failure) {
      if (outcome.kind === 'inDoubt' && this.request.requestId && !this.mayBeOpen) this.#lostAt = performance.now();
    } else if (outcome.allowed) {
      this.reservation = outcome.reservation;
      this.#holdMs = millisOf(outcome.hold);
      this.#lostAt = undefined;
    } else if (!outcome.degraded) {
      // A denial that was made without the store says nothing of an earlier attempt.
      this.#lostAt = undefined;
    }
    return outcome;
  }

  /** Runs beside the work, until the signal rejects it. If the check's reply was lost, it first finds the reservation. */
  async keepOpen(signal: AbortSignal): Promise<void> {
    for (let waits = 0; this.isInDoubt && !this.isTooOldToRepeat; waits++) {
      await sleep(backoff(waits), signal, false);
      const at = this.replicas.choose(this.replica + 1);
      if (at !== undefined) await this.attempt(at, signal);
    }
    if (this.reservation) await this.#keepRenewing(signal);
  }

  /**
   * A renewal is cut short when the next one is due, so that a silent replica cannot use up the hold. The next then
   * has its whole timeout, in case every replica is slow.
   */
  async #keepRenewing(signal: AbortSignal): Promise<void> {
    const interval = Math.min((this.#holdMs || USUAL_HOLD_MS) / RENEWALS_PER_HOLD, LONGEST_TIMER_MS);
    let [from, started, wasCutShort, hasWarned] = [this.replica, performance.now(), false, false];
    for (;;) {
      await sleep(started + interval - performance.now(), signal, false);
      signal.throwIfAborted();
      started = performance.now();
      const at = this.replicas.choose(from);
      if (at === undefined) continue;
      const attempt = new AbortController();
      const cancel = () => attempt.abort();
      const cut: AttemptTimer | undefined = wasCutShort ? undefined : new AttemptTimer(interval, cancel);
      signal.addEventListener('abort', cancel);
      const answer = await this.replicas.send(at, LimiterService.renew, { reservation: this.reservation }, attempt.signal);
      signal.removeEventListener('abort', cancel);
      cut?.stop();
      wasCutShort = cut?.hasExpired ?? false;
      from = answer instanceof Failure || !answer.renewed ? at + 1 : at;
      if (!(answer instanceof Failure || answer.renewed || hasWarned || this.isSettling)) {
        hasWarned = true;
        this.replicas.warn(NOT_RENEWED);
      }
    }
  }
}
