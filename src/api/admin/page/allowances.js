// The cards for limits that differ from the policy's numbers: overrides, grants and adaptive limits.

import { callerCell, nothing, showCard } from './card.js';
import { code, note } from './dom.js';
import { number, span } from './format.js';

/** @param {Status} status */
export function showAllowances({ overrides, grants, adaptive, now, stores, unreadOverrides }) {
  const down = stores.filter((store) => store.trouble?.state === 'down' && !unreadOverrides.includes(store.name));
  const gaps = [
    ...unreadOverrides.map((name) => `Those in the store ${name} have not been read yet.`),
    ...down.map(({ name }) => `Those in the store ${name} are as they were when it went down.`),
  ];
  const empty = nothing(unreadOverrides.length > 0 ? 'None is known.' : 'None is set.');
  showCard({ ...allowanceCard('Limit', ''), id: 'overrides', title: 'Overrides', empty, gaps }, overrides);
  showCard({ ...allowanceCard('Adds', '+'), id: 'grants', title: 'Grants', gaps }, grants);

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
 * @param {string} label
 * @param {string} sign
 * @returns {Omit<import('./card.js').Card<Allowance>, 'id' | 'title'>}
 */
export function allowanceCard(label, sign) {
  const ofPolicy = (/** @type {Allowance} */ { policyLimit }) => (policyLimit === null ? 'unknown' : number(policyLimit));
  return {
    key: (row) => [row.id],
    caller: ({ domain, descriptor, name, owner }) => ({ domain, descriptor, limit: owner ? name : '' }),
    columns: [
      ['Caller', '', (row) => callerCell(row.descriptor || (row.owner ? 'everyone' : row.id), `${row.domain} · ${row.name}${row.owner ? ' · whole budget' : ''}`)],
      [label, 'figure long', (row) => [sign + number(row.figure), row.burst !== null && note(`burst: ${number(row.burst)}`), note(`policy: ${ofPolicy(row)}`)]],
      ['Ends in', 'figure', (row) => (row.secondsLeft === null ? 'never' : span(row.secondsLeft))],
    ],
  };
}
