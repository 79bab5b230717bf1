/** What is asked of Penstock. */

import type * as wire from './limiter.js';

/** Keys and values, in the order in which the policy nests them. Use pairs if a key is a number. */
export type Entries = Readonly<Record<string, string>> | readonly (readonly [string, string])[];

/** A descriptor's entries, or those along with a cost of its own. */
export type Descriptor = Entries | { readonly entries: Entries; readonly cost: number };

/** Some descriptors of one domain, which are decided together. */
export interface Call {
  readonly domain: string;
  readonly descriptors: readonly Descriptor[];
  /** Of each descriptor that has none of its own. The default is 1, and 0 only reads. Under `hold` it is an estimate. */
  readonly cost?: number;
  /** For limits with a price list. */
  readonly amounts?: Readonly<Record<string, number>>;
  /**
   * Makes every check of this call a repeat of the first, which is charged once. It must be hard to guess,
   * and no end user may choose it.
   */
  readonly requestId?: string;
}

/** @internal Throws a TypeError for what could not be sent, since gRPC would report that as an outage. */
export function requestOf({ domain, descriptors, cost, amounts = {}, requestId }: Call): wire.CheckRequest {
  if (requestId === '') throw new TypeError('requestId must not be empty');
  const counts: Record<string, number> = {};
  for (const name of Object.keys(amounts)) counts[name] = count(name, amounts[name]);
  return {
    domain: text('domain', domain),
    descriptors: descriptors.map((own) =>
      hasOwnCost(own) ? descriptorOf(own.entries, own.cost) : descriptorOf(own, cost),
    ),
    amounts: counts,
    requestId: text('requestId', requestId ?? ''),
    // The client does a leaky bucket's waiting, so that an attempt's deadline can be short.
    noWait: true,
    forHttp: false,
  };
}

function hasOwnCost(descriptor: Descriptor): descriptor is Exclude<Descriptor, Entries> {
  return 'cost' in descriptor && typeof descriptor.cost === 'number' && typeof descriptor.entries === 'object';
}

function descriptorOf(entries: Entries, cost: number | undefined): wire.Descriptor {
  const pairs: readonly (readonly [string, string])[] = Array.isArray(entries) ? entries : Object.entries(entries);
  return {
    entries: pairs.map(([key, value]) => ({ key: text('a key', key), value: text(key, value) })),
    cost: cost === undefined ? undefined : count('cost', cost),
    refund: false,
  };
}

/** The message leaves out the value, which may be a secret. */
function text(name: string, value: unknown): string {
  if (typeof value !== 'string') throw new TypeError(`${name} must be a string, and is of type ${typeof value}`);
  return value;
}

function count(name: string, figure: unknown): number {
  if (!isCount(figure)) throw new TypeError(`${name} must be a number from 0 up`);
  return Math.ceil(figure);
}

/** @internal A fraction is one too, and is rounded up. */
export function isCount(figure: unknown): figure is number {
  return typeof figure === 'number' && figure >= 0 && figure <= Number.MAX_SAFE_INTEGER;
}
