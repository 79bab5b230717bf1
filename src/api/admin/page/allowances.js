// The cards for limits that differ from the policy's numbers: overrides, grants and adaptive limits.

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
    key: (row) => [row.domain, row.rule, row.name, row.owner],
    columns: [
      ['Pool', '', (row) => [code(row.owner || row.rule), note(`${row.domain} · ${row.name} · ${lastCall(row, now)}`)]],
      ['In use', 'figure', (row) => number(row.used)],
      ['Limit', 'figure', (row) => [number(row.limit), note(`of ${number(row.ceiling)}`)]],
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
    key: (row) => [row.id],
    caller: ({ domain, descriptor, name, owner }) => ({ domain, descriptor, limit: owner ? name : '' }),
    columns: [
      ['Caller', '', (row) => callerCell(row.descriptor || (row.owner ? 'everyone' : row.id), `${row.domain} · ${row.name}${row.owner ? ' · whole budget' : ''}`)],
      [label, 'figure long', (row) => [sign + number(row.figure), row.burst !== null && note(`burst: ${number(row.burst)}`), note(`policy: ${ofPolicy(row)}`)]],
      ['Ends in', 'figure', (row) => (row.secondsLeft === null ? 'never' : span(row.secondsLeft))],
    ],
  };
}
