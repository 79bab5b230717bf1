/** What a call has really used. */

import { isCount } from './call.js';
import type * as wire from './limiter.js';

const LONGEST_PAUSE_MS = 600_000;

/** Whatever it leaves out keeps its estimate. */
export class Usage {
  /** For limits with no `cost` of their own. */
  cost?: number;
  /** For limits with a price list. */
  amounts: Record<string, number | undefined> = {};
  /** The service turned the call away, or timed out. It counts against an adaptive limit. */
  overloaded = false;
  /** The service's response code. The policy says which codes count as overload. */
  status?: number;
  /** How long the call's `pausable` limits are to deny every caller, up to ten minutes. */
  pauseMs?: number;

  /** Takes `status` from the service's response, and `pauseMs` from the `Retry-After` of a 429 or a 503. */
  recordResponse(status: number, headers: Headers | Readonly<Record<string, unknown>>): void {
    this.status = status;
    if (status !== 429 && status !== 503) return;
    const pairs = Symbol.iterator in headers ? [...(headers as Headers)] : Object.entries(headers);
    const text = String(pairs.find(([name]) => name.toLowerCase() === 'retry-after')?.[1]).trim();
    // `Date.parse` alone would take nearly anything for a date.
    const pauseMs = text.endsWith('GMT') ? Date.parse(text) - Date.now() : Number(text) * 1000;
    if (pauseMs > 0) this.pauseMs = pauseMs;
  }
}

/** @internal A figure that is no count is left out, so that the rest is still settled. */
export function settleOf(usage: Usage, warn: (text: string) => void): wire.SettleRequest {
  const countOf = (name: string, figure: unknown) => {
    if (isCount(figure)) return Math.ceil(figure);
    if (figure !== undefined) warn(`the usage's ${name} is no count, so its estimate stays`);
    return undefined;
  };
  const amounts: Record<string, number> = {};
  for (const [name, figure] of Object.entries(usage.amounts ?? {})) {
    const count = countOf(name, figure);
    if (count !== undefined) amounts[name] = count;
  }
  const { status = 0, pauseMs = 0 } = usage;
  const pause = Math.ceil(Math.min(pauseMs, LONGEST_PAUSE_MS));
  return {
    reservation: '',
    cost: countOf('cost', usage.cost),
    amounts,
    overloaded: Boolean(usage.overloaded),
    status: Number.isInteger(status) && status > 0 && status < 1000 ? status : 0,
    pause: pause > 0 ? { seconds: Math.floor(pause / 1000), nanos: (pause % 1000) * 1e6 } : undefined,
  };
}
