// Shows one customer's budgets, overrides, grants, credit and latest charges.

import { allowanceCard } from './allowances.js';
import { follow } from './api.js';
import { creditFact, factsOf, limitTitle } from './budget.js';
import { makeTable } from './card.js';
import { byId, code, make, note, update, verdict } from './dom.js';
import { dateTime, number, span } from './format.js';

/** Each refresh reads the ledger, so it is less frequent than the page's. */
const REFRESH_MS = 10_000;
const CHARGES = 10;

/**
 * @param {object} customer
 * @param {AbortSignal} signal
 */
export function showCustomer(customer, signal) {
  const show = (/** @type {Child[]} */ ...children) => update(byId('customer'), ...children);
  show(verdict('', 'Reading…'));
  void follow(
    'v1/customer',
    { body: customer, intervalMs: REFRESH_MS, signal },
    (/** @type {Customer} */ answer) => show(...describe(answer)),
    (cause) => show(verdict('bad', cause)),
  );
}

/** @param {Customer} answer */
function describe({ customer, budgets, incomplete, isCut, overrides, grants }) {
  if (budgets.length + incomplete.length === 0) {
    return [verdict('warn', `No limit in this domain counts by the keys of ${customer}`), note('Explain the call to see why no rule matches.')];
  }
  const isUnused = budgets.length > 0 && budgets.every(({ limit }) => limit.state?.used === 0);
  return [
    verdict('', customer),
    note(`As of ${dateTime(Date.now())}.`, isUnused && ' It has spent nothing. A name that has made no call looks the same, so check the spelling.'),
    ...part('limits', 'Limits', ...budgets.map(budgetBlock), ...incomplete.map(incompleteNote), isCut && note('It has more limits than these.')),
    ...part('overrides', 'Overrides', ...allowances('Limit', '', overrides)),
    ...part('grants', 'Grants', ...allowances('Adds', '+', grants)),
    ...ledgerParts(budgets),
  ];
}

/**
 * @param {string} id
 * @param {string} title
 * @param {Child[]} children
 */
const part = (id, title, ...children) => [make('h3', '', title), make('div', { id: `customer-${id}` }, ...children)];

/** @param {Customer['incomplete'][number]} limit */
function incompleteNote({ name, needs }) {
  return note(`${name} is not shown, because this customer may have several of its budgets. Add ${needs.join(' and ') || 'the rest of the descriptor'} to see one.`);
}

/** @param {CustomerBudget} budget */
function budgetBlock({ owner, limit, dependsOnCall, ledger }) {
  const { state } = limit;
  const title = dependsOnCall ? [make('b', '', limit.name)] : limitTitle(limit);
  const block = (/** @type {string} */ level, /** @type {string} */ facts) =>
    make('div', 'explained', ...title, make('div', level, facts), note(owner ? code(owner) : 'shared by all callers'));
  if (!state) return block('warn', `Cannot be read: ${limit.storeError}`);
  if (!dependsOnCall) return block(state.remaining === 0 || state.blockedSeconds || state.paused ? 'bad' : '', factsOf(limit, state));
  const latest = ledger?.latestLimit ?? null;
  const left = latest === null ? null : Math.max(latest - state.used, 0);
  const facts = [
    `${number(state.used)} used`,
    latest === null
      ? 'the limit depends on the rest of the descriptor, so give all of it to see what is left'
      : `${number(left ?? 0)} of ${number(latest)} left, by the limit that its latest call had`,
    creditFact({ ...state, remaining: state.credit }),
    state.blockedSeconds && `blocked for ${span(state.blockedSeconds)}`,
    state.used > 0 && `full again in ${span(state.resetSeconds)}`,
  ];
  return block(left === 0 && state.credit === 0 ? 'bad' : '', facts.filter(Boolean).join('; '));
}

/**
 * @param {string} label
 * @param {string} sign
 * @param {Listed<Allowance>} list
 */
function allowances(label, sign, { rows, total }) {
  return [rows.length > 0 ? makeTable(allowanceCard(label, sign), rows) : note('None.'), total > rows.length && note(`The first ${number(rows.length)} of ${number(total)}.`)];
}

/** @param {CustomerBudget[]} budgets */
function ledgerParts(budgets) {
  const unread = budgets.flatMap(({ limit, ledgerError }) => (ledgerError ? [make('p', 'warn', `Those of ${limit.name} cannot be read: ${ledgerError}.`)] : []));
  const ledgers = budgets.flatMap(({ ledger }) => ledger ?? []);
  if (ledgers.length + unread.length === 0) return [make('p', 'faint', 'Credit and charges are kept only for fixed windows in PostgreSQL, and none of these limits is one.')];
  const credits = ledgers.flatMap((ledger) => ledger.credits);
  const charges = ledgers.flatMap((ledger) => ledger.charges).sort((a, b) => Date.parse(b.at) - Date.parse(a.at));
  const none = (/** @type {string} */ text) => unread.length === 0 && note(text);
  return [
    ...part('credit', 'Credit', credits.length > 0 ? creditTable(credits) : none('None is left.'), ...unread),
    ...part('charges', 'Latest charges', charges.length > 0 && chargeTable(charges.slice(0, CHARGES)), ...unread.map((line) => line.cloneNode(true)),
      note('Only adjustments, and calls with a reservation or a request id, leave a charge. Other calls count without one.')),
  ];
}

/** @param {Credit[]} credits */
function creditTable(credits) {
  /** @type {Parameters<typeof makeTable<Credit>>[0]} */
  const table = {
    key: (row) => [row.name, row.id],
    columns: [
      ['Id', '', (row) => [code(row.id), note(`${row.name} · granted ${dateTime(Date.parse(row.at))}`)]],
      ['Left', 'figure long', (row) => [number(row.left), note(`of ${number(row.amount)}`)]],
      ['Expires', 'figure long', (row) => (row.expires ? dateTime(Date.parse(row.expires)) : 'never')],
    ],
  };
  return makeTable(table, credits);
}

/** @param {Charge[]} charges */
function chargeTable(charges) {
  const details = (/** @type {Charge} */ { name, at, requestId, amounts, reason }) => {
    const counts = Object.entries(amounts).map(([amount, count]) => `${number(count)} ${amount}`);
    return [name, dateTime(Date.parse(at)), requestId, counts.join(', '), reason].filter(Boolean).join(' · ');
  };
  /** @type {Parameters<typeof makeTable<Charge>>[0]} */
  const table = {
    key: (row) => [row.at, charges.indexOf(row)],
    columns: [
      ['Call', '', (row) => [code(row.entries.map(({ key, value }) => `${key}=${value}`).join(',') || 'adjustment'), note(details(row))]],
      ['Cost', 'figure long', (row) => number(row.cost)],
      ['State', 'figure long', (row) => row.state],
    ],
  };
  return makeTable(table, charges);
}
