/** What is asked of Penstock. */

import type * as wire from './limiter.js';

/**
 * Keys and values, in the order in which the policy nests them. An object puts a key such as "1" first, so
 * give such entries as pairs or a Map: `[['plan', 'pro'], ['1', 'a']]`.
 */
export type Entries = Readonly<Record<string, string>> | Iterable<readonly [string, string]>;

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
  return {
    entries: pairsOf(entries).map(([key, value]) => ({ key: text('a key', key), value: text(key, value) })),
    cost: cost === undefined ? undefined : count('cost', cost),
    refund: false,
  };
}

/** Each of these mistakes would make a descriptor that matches no rule, and so is not limited. */
function pairsOf(entries: Entries): (readonly [string, string])[] {
  const isList = Symbol.iterator in entries;
  const pairs = isList ? [...entries] : Object.entries(entries);
  if (pairs.length === 0 || (isList && !pairs.every((pair) => Array.isArray(pair) && pair.length === 2))) {
    throw new TypeError('a descriptor must be an object with some keys, or a list of [key, value] pairs');
  }
  if (!isList && pairs.length > 1 && /^\d+$/.test(pairs[0][0])) {
    throw new TypeError(`an object puts the key "${pairs[0][0]}" first, so give this descriptor as [key, value] pairs`);
  }
  return pairs;
}

/** The message leaves out the value, which may be a secret. */
function text(name: string, value: unknown): string {
  if (typeof value !== 'string') throw new TypeError(`${name} must be a string, and is of type ${typeof value}`);
  return value;
}

function count(name: string, figure: unknown): number {
  if (!isCount(figure)) throw new TypeError(`${name} must be a number from 0 to Number.MAX_SAFE_INTEGER`);
  return Math.ceil(figure);
}

/** @internal A fraction is one too, and is rounded up. */
export function isCount(figure: unknown): figure is number {
  return typeof figure === 'number' && figure >= 0 && figure <= Number.MAX_SAFE_INTEGER;
}
