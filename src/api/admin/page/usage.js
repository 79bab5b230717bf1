// Lists the budgets that are near their quota. PostgreSQL's usage report has all of its own, but is costly, so it is
// read only once a minute or after an operator's change. The replicas list those in other stores.

import { ask, causeOf } from './api.js';
import { callerCell, nothing, showCard } from './card.js';
import { byId, make, note } from './dom.js';
import { dateTime, number, span } from './format.js';
import { callerGaps, oldReading } from './replicas.js';

const REFRESH_MS = 60_000;
const SHORTEST_REFRESH_MS = 5000;
const NEAR_PERCENT = 80;
const MOST = 1000;

/**
 * @typedef {object} Row
 * @property {Call} call
 * @property {string} name
 * @property {unknown[]} key
 * @property {number} used
 * @property {number} whole
 * @property {number} left
 * @property {number} fullAtMs
 * @property {boolean} [mayHaveOtherLimit]
 * @property {Child[]} notes
 */

/** @type {{ rows: Row[], gap: string, isRead: boolean }} */
let report = { rows: [], gap: 'PostgreSQL’s are being read.', isRead: false };
let [askedAt, dueAt] = [0, 0];
/** The domains, overrides and grants, as they last were. */
let inputs = '';

/** @param {Status} status */
export function showUsage(status) {
  const { usageDomains, hasWatchedQuotas, overrides, grants } = status;
  if (usageDomains.length === 0 && !hasWatchedQuotas) {
    byId('usage').hidden = true;
    return;
  }
  const latest = JSON.stringify([usageDomains, ...[overrides, grants].map(({ total, rows }) => [total, rows.map((row) => [row.id, row.figure])])]);
  // The store's report may follow a change a moment later.
  if (latest !== inputs) dueAt = Math.min(dueAt, Math.max(Date.now() + 1000, askedAt + SHORTEST_REFRESH_MS));
  inputs = latest;
  if (usageDomains.length > 0 && Date.now() >= dueAt) {
    [askedAt, dueAt] = [Date.now(), Date.now() + REFRESH_MS];
    void read(usageDomains);
  }
  draw(status);
}

/** @param {string[]} domains */
async function read(domains) {
  /** @type {Row[]} */
  const rows = [];
  let isCut = false;
  try {
    for (const domain of domains) {
      const query = new URLSearchParams({ domain, above: `${NEAR_PERCENT}%`, most: String(MOST) });
      /** @type {{ rows: Usage[], next: string | null }} */
      const page = await ask(`v1/usage?${query}`, { timeoutMs: REFRESH_MS / 2 });
      rows.push(...page.rows.map((row) => ofLedger(domain, row)));
      isCut ||= page.next !== null;
    }
  } catch (error) {
    report = { rows: [], gap: `Those in PostgreSQL cannot be read. ${causeOf(error)}`, isRead: false };
    return;
  }
  const cut = isCut ? ' There are more than these, which `penstock usage` lists.' : '';
  report = { rows, gap: `Those in PostgreSQL were read at ${dateTime(Date.now())}, each with the limit that its latest call had.${cut}`, isRead: true };
}

/**
 * @param {string} domain
 * @param {Usage} usage
 * @returns {Row}
 */
function ofLedger(domain, { name, owner, end, used, limit, reserved, creditUsed, credit }) {
  return {
    call: { domain, descriptor: owner, limit: name },
    name,
    key: [domain, name, owner, end],
    used: used - reserved,
    whole: limit || creditUsed + credit,
    left: Math.max(limit - used, 0) + credit,
    fullAtMs: Date.parse(end),
    notes: [reserved > 0 && `${number(reserved)} more reserved`, credit > 0 && `${number(credit)} of what is left is credit`],
  };
}

/**
 * @param {NearQuota} budget
 * @param {number} now
 * @returns {Row}
 */
function ofReplicas({ domain, name, budget, descriptor, used, limit, fullAt, readAt, mayHaveOtherLimit }, now) {
  const left = Math.max(limit - used, 0);
  const fullAtMs = Date.now() + (fullAt - now) / 1000;
  return { call: { domain, descriptor }, name, key: [budget], used, whole: limit, left, fullAtMs, mayHaveOtherLimit, notes: [oldReading(readAt, now)] };
}

/** @param {Status} status */
function draw({ usageDomains, hasWatchedQuotas, callers, fleet, now }) {
  const plain = (/** @type {string} */ text) => text.toLowerCase().replaceAll('\\', '');
  const words = plain(byId('search').value).split(/\s+/);
  const isWanted = (/** @type {Row} */ { call, name }) => words.every((word) => plain(`${call.domain} ${call.descriptor} ${name}`).includes(word));
  const hasLedger = usageDomains.length > 0;
  const rows = [...(hasLedger ? report.rows.filter(isWanted) : []), ...callers.nearQuota.rows.map((budget) => ofReplicas(budget, now))];
  rows.sort((a, b) => Number(a.mayHaveOtherLimit ?? false) - Number(b.mayHaveOtherLimit ?? false) || b.used * a.whole - a.used * b.whole);
  const gapsOfReplicas = [
    `${hasLedger ? 'Outside PostgreSQL, a' : 'A'} budget is listed only once a running replica has seen a call on it at ${NEAR_PERCENT}% or more.`,
    callers.omitsNearQuota && 'More of those are near than it has room for.',
    ...callerGaps(fleet),
  ];
  /** @type {import('./card.js').Card<Row>} */
  const card = {
    id: 'usage',
    title: 'Near a quota',
    remark: `${NEAR_PERCENT}% or more used`,
    empty: nothing(report.isRead && !hasWatchedQuotas ? 'Nobody is.' : 'None is known.'),
    gaps: [hasLedger && report.gap, ...(hasWatchedQuotas ? gapsOfReplicas : [])],
    key: (row) => row.key,
    caller: (row) => row.call,
    columns: [
      ['Owner', '', ({ call, name }) => callerCell(call.descriptor || 'everyone', `${call.domain} · ${name}`)],
      ['Used', 'figure long', usedCell],
      ['Resets in', 'figure', (row) => span(Math.max(row.fullAtMs - Date.now(), 0) / 1000)],
    ],
  };
  showCard(card, { total: rows.length + callers.nearQuota.total - callers.nearQuota.rows.length, rows });
}

/** @param {Row} row */
function usedCell({ used, whole, left, mayHaveOtherLimit, notes }) {
  if (mayHaveOtherLimit) return [make('b', '', number(used)), note(`of ${number(whole)}, unless a later call had another plan’s limit`)];
  const lines = [`of ${number(whole)}`, `${number(left)} left`, ...notes];
  return [make('b', left === 0 ? 'bad' : 'warn', number(used)), ...lines.map((line) => line && note(line))];
}
