/** Repeats a settle until a replica answers, and logs one that is given up. */

import type { Check } from './check.js';
import { Refused, Unsettled } from './errors.js';
import { LimiterService, type SettleRequest } from './limiter.js';
import { Failure } from './replicas.js';
import { backoff, sleep } from './waiting.js';

/**
 * `already_settled` may be the work of an attempt whose reply was lost. After `unknown`, Penstock has no such
 * reservation, or has closed and forgotten it. `no_reservation` means that the call opened none.
 */
export type SettleState = 'settled' | 'already_settled' | 'unknown' | 'no_reservation';

/** While this many are under way, a further settle is not repeated. */
const MOST_SETTLES = 10_000;
const NO_RESERVATION =
  'usage was given for a call with no reservation, so it is not charged: ' +
  'Penstock was away, the estimate was 0, or no limit has `hold`';

/** @internal */
export class Settles {
  readonly #underWay = new Set<Promise<unknown>>();

  async flush(): Promise<void> {
    while (this.#underWay.size > 0) await Promise.allSettled(this.#underWay);
  }

  /** A refusal leaves the reservation open. */
  settle(check: Check, request: SettleRequest): Promise<SettleState> {
    return this.#track(settleAndLog(check, request, this.#underWay.size < MOST_SETTLES));
  }

  /** A reservation's last settle, which never rejects. After a refusal it still frees the slots. */
  close(check: Check, request: SettleRequest): Promise<SettleState | undefined> {
    const withoutAmounts = (error: unknown) =>
      error instanceof Refused ? this.settle(check, { ...request, amounts: {} }) : undefined;
    return this.#track(this.settle(check, request).catch(withoutAmounts).catch(() => undefined));
  }

  /** Refunds the estimate of a call whose work never began, once the attempt that is `sending` has ended. */
  giveBack(check: Check, sending?: Promise<unknown>): void {
    if (check.hasCallersId || !(sending || check.mayBeOpen)) return;
    const amounts = Object.fromEntries(Object.keys(check.request.amounts).map((name) => [name, 0]));
    const nothing: SettleRequest = { reservation: '', cost: 0, amounts, overloaded: false, status: 0, pause: undefined };
    void this.#track(Promise.resolve(sending).then(() => this.close(check, nothing)));
  }

  #track<T>(settling: Promise<T>): Promise<T> {
    const forget = () => this.#underWay.delete(settling);
    this.#underWay.add(settling);
    settling.then(forget, forget);
    return settling;
  }
}

/** The log leaves out the reservation's id, with which anyone could settle. */
async function settleAndLog(check: Check, request: SettleRequest, hasRoom: boolean): Promise<SettleState> {
  const { logger } = check.replicas.settings;
  const usage = () => JSON.stringify({ cost: request.cost, amounts: request.amounts });
  check.isSettling = true;
  try {
    const { state, mayHaveRun } = await repeat(check, request, hasRoom);
    if (state === 'no_reservation') {
      if (request.cost || Object.values(request.amounts).some(Boolean)) check.replicas.warn(NO_RESERVATION);
    } else if (state !== 'settled' && !(state === 'already_settled' && mayHaveRun)) {
      logger.warn(`a reservation was ${state}, so its usage ${usage()} may not be charged`);
    }
    return state;
  } catch (error) {
    check.isSettling = !(error instanceof Refused);
    logger.error(`a settle was ${error instanceof Refused ? 'refused' : 'given up'}: ${String(error)}. Its usage was ${usage()}`);
    throw error;
  }
}

async function repeat(check: Check, request: SettleRequest, hasRoom: boolean) {
  const { replicas } = check;
  const deadline = performance.now() + replicas.settings.settleTimeoutMs;
  let [from, mayHaveRun] = [check.replica, false];
  for (let waits = 0; check.mayBeOpen; waits++) {
    if (check.isTooOldToRepeat) throw new Unsettled('the reply to its check was lost');
    // Neither the breakers nor the retry budget hold a settle back.
    from = replicas.choose(from) ?? from % replicas.count;
    let cause: string;
    if (check.reservation) {
      const answer = await replicas.send(from, LimiterService.settle, { ...request, reservation: check.reservation });
      if (!(answer instanceof Failure)) {
        if (answer.warning) replicas.warn(answer.warning);
        return { state: answer.state as SettleState, mayHaveRun };
      }
      if (answer.kind === 'refused') throw new Refused(answer.cause);
      mayHaveRun ||= answer.kind !== 'notSent';
      cause = answer.cause;
    } else {
      // The check's reply was lost, and repeating it gives the reservation.
      const outcome = await check.attempt(from);
      if (!check.isInDoubt) continue;
      cause = outcome instanceof Failure ? outcome.cause : "Penstock's store is away";
    }
    if (!hasRoom) throw new Unsettled(`${MOST_SETTLES} other settles are waiting, and ${cause}`);
    await sleep(Math.min(backoff(waits), deadline - performance.now()));
    if (performance.now() >= deadline) throw new Unsettled(cause);
    from++;
  }
  return { state: 'no_reservation' as const, mayHaveRun };
}
