// The limits that are not the policy's own numbers: overrides, grants and adaptive limits.

import { callerCell, nothing, showCard } from './card.js';
import { code, note } from './dom.js';
import { number, span } from './format.js';

/** @param {Status} status */
export function showAllowances({ overrides, grants, adaptive, now }) {
  const overridden = allowanceCard('overrides', 'Overrides', 'Limit', '');
  showCard({ ...overridden, empty: nothing('None is set.') }, overrides);
  showCard(allowanceCard('grants', 'Grants', 'Adds', '+'), grants);

  /** @type {import('./card.js').Card<AdaptiveLimit>} */
  const card = {
    id: 'adaptive',
    title: 'Adaptive limits',
    key: (own) => [own.domain, own.rule, own.name, own.owner],
    columns: [
      ['Pool', '', (own) => [code(own.owner || own.rule), note(`${own.domain} · ${own.name} · ${lastCall(own, now)}`)]],
      ['In use', 'figure', (own) => number(own.used)],
      ['Limit', 'figure', (own) => [number(own.limit), note(`of ${number(own.ceiling)}`)]],
    ],
  };
  showCard(card, adaptive);
}

/**
 * @param {AdaptiveLimit} limit
 * @param {number} now
 */
const lastCall = ({ askedAt }, now) => `as of ${span(Math.max(now - askedAt, 0) / 1e6)} ago`;

/**
 * @param {string} id
 * @param {string} title
 * @param {string} label
 * @param {string} sign
 * @returns {import('./card.js').Card<Allowance>}
 */
function allowanceCard(id, title, label, sign) {
  const ofPolicy = (/** @type {Allowance} */ { policyLimit }) => (policyLimit === null ? 'unknown' : number(policyLimit));
  return {
    id,
    title,
    key: (own) => [own.id],
    caller: ({ domain, descriptor, name, owner }) => ({ domain, descriptor, limit: owner ? name : '' }),
    columns: [
      ['Caller', '', (own) => callerCell(own.descriptor || (own.owner ? 'everyone' : own.id), `${own.domain} · ${own.name}${own.owner ? ' · whole budget' : ''}`)],
      [label, 'figure long', (own) => [sign + number(own.figure), own.burst !== null && note(`burst: ${number(own.burst)}`), note(`policy: ${ofPolicy(own)}`)]],
      ['Ends in', 'figure', (own) => (own.secondsLeft === null ? 'never' : span(own.secondsLeft))],
    ],
  };
}
