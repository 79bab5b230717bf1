// Lists the owners near their quota. The report is costly for PostgreSQL, so it is read only once a minute.

import { ask, causeOf } from './api.js';
import { callerCell, nothing, showCard } from './card.js';
import { byId, make, note } from './dom.js';
import { dateTime, number, span } from './format.js';

const REFRESH_MS = 60_000;
const NEAR_PERCENT = 80;
const MOST = 1000;

/** @typedef {Usage & { domain: string }} Row */

/** @type {{ rows: Row[], remark: string, empty: string }} */
let report = { rows: [], remark: '', empty: 'Reading…' };
let asked = { at: 0, domains: '' };

/** @param {Status} status */
export function showUsage({ usageDomains }) {
  if (usageDomains.length === 0) {
    byId('usage').hidden = true;
    return;
  }
  if (Date.now() - asked.at > REFRESH_MS || asked.domains !== usageDomains.join()) {
    asked = { at: Date.now(), domains: usageDomains.join() };
    void read(usageDomains).then(draw);
  }
  draw();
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
      rows.push(...page.rows.map((row) => ({ ...row, domain })));
      isCut ||= page.next !== null;
    }
  } catch (error) {
    report = { rows: [], remark: '', empty: `Usage cannot be read. ${causeOf(error)}` };
    return;
  }
  rows.sort((a, b) => (b.used - b.reserved) * whole(a) - (a.used - a.reserved) * whole(b));
  const cut = isCut ? `; there are more than these, which \`penstock usage\` lists` : '';
  report = { rows, remark: `${NEAR_PERCENT}% or more, at ${dateTime(Date.now())}${cut}`, empty: 'Nobody is.' };
}

function draw() {
  const plain = (/** @type {string} */ text) => text.toLowerCase().replaceAll('\\', '');
  const words = plain(byId('search').value).split(/\s+/);
  const rows = report.rows.filter((row) => words.every((word) => plain(`${row.domain} ${row.owner} ${row.name}`).includes(word)));
  /** @type {import('./card.js').Card<Row>} */
  const card = {
    id: 'usage',
    title: 'Near a quota',
    remark: report.remark,
    empty: report.remark ? nothing(report.empty) : report.empty,
    key: (row) => [row.domain, row.name, row.owner, row.end],
    caller: ({ domain, owner, name }) => ({ domain, descriptor: owner, limit: name }),
    columns: [
      ['Owner', '', (row) => callerCell(row.owner, `${row.domain} · ${row.name}`)],
      ['Used', 'figure long', usedCell],
      ['Resets in', 'figure', (row) => span(Math.max(Date.parse(row.end) - Date.now(), 0) / 1000)],
    ],
  };
  showCard(card, { total: rows.length, rows });
}

/** @param {Row} row */
function whole({ limit, creditUsed, credit }) {
  return limit || creditUsed + credit;
}

/** @param {Row} row */
function usedCell(row) {
  const { used, limit, reserved, credit } = row;
  const settled = used - reserved;
  const parts = [`of ${number(whole(row))}${limit ? '' : ' prepaid'}`];
  if (reserved > 0) parts.push(`${number(reserved)} reserved`);
  if (limit > 0 && credit > 0) parts.push(`${number(credit)} of credit left`);
  return [make('b', settled >= whole(row) && credit === 0 ? 'bad' : 'warn', number(settled)), note(parts.join(', and '))];
}
