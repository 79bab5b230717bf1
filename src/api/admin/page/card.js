// A card: a section of the page that shows one list as a table.

import { byId, code, make, note, update } from './dom.js';
import { number } from './format.js';

const SHORT = 10;

/**
 * @template Row
 * @typedef {object} Card
 * @property {string} id
 * @property {string} title
 * @property {string} [remark]
 * @property {[label: string, className: string, cell: (row: Row) => Child | Child[]][]} columns
 * @property {(row: Row) => unknown[]} key tells a row from the others
 * @property {(row: Row) => Call} [caller] what a click explains
 * @property {(string | false | null)[]} [gaps] sentences that say what the list leaves out
 * @property {string} [empty] what to say of an empty list; without it, the card is hidden
 */

/** @type {Set<string>} */
const expanded = new Set();
/** @type {Map<string, () => void>} */
const redraw = new Map();

/**
 * @template Row
 * @param {Card<Row>} card
 * @param {Listed<Row>} list
 */
export function showCard(card, list) {
  redraw.set(card.id, () => showCard(card, list));
  const rows = expanded.has(card.id) ? list.rows : list.rows.slice(0, SHORT);
  const toggle = expanded.has(card.id) ? 'Show fewer' : `Show ${number(list.rows.length - SHORT)} more`;
  const isCut = rows.length === list.rows.length && rows.length < list.total;
  const gaps = (card.gaps ?? []).filter(Boolean).join(' ');
  byId(card.id).hidden = rows.length === 0 && !card.empty;
  update(
    byId(card.id),
    make('h2', '', `${card.title} `, make('small', '', card.remark)),
    rows.length > 0 ? makeTable(card, rows) : note(card.empty),
    list.rows.length > SHORT && make('button', { class: 'more', 'data-card': card.id }, toggle),
    isCut && note(`The first ${number(rows.length)} of ${number(list.total)}. Search for the rest.`),
    gaps && make('div', 'faint partial', gaps),
  );
}

/**
 * @template Row
 * @param {Pick<Card<Row>, 'columns' | 'key' | 'caller'>} card
 * @param {Row[]} rows
 */
export function makeTable(card, rows) {
  const heading = card.columns.map(([label, className]) => make('th', className, label));
  const body = make('tbody', '', ...rows.map((row) => makeRow(card, row)));
  return make('table', '', make('thead', '', make('tr', '', ...heading)), body);
}

/**
 * @template Row
 * @param {Pick<Card<Row>, 'columns' | 'key' | 'caller'>} card
 * @param {Row} row
 */
function makeRow({ columns, key, caller }, row) {
  const cells = columns.map(([label, className, cell]) => {
    const content = [cell(row)].flat();
    const classes = content[0] === '0' ? `${className} zero` : className;
    return make('td', { class: classes, 'data-label': label }, ...content);
  });
  // Encoded, since `make` rewrites the invisible characters of an attribute.
  const target = caller && { 'data-call': encodeURIComponent(JSON.stringify(caller(row))) };
  return make('tr', { 'data-key': JSON.stringify(key(row)), ...target }, ...cells);
}

/**
 * Makes the first cell of a row that can be clicked to explain its caller.
 * @param {string} descriptor
 * @param {string} detail
 */
export function callerCell(descriptor, detail) {
  return [make('span', { role: 'button', tabindex: '0', title: 'Explain' }, code(descriptor)), note(detail)];
}

/**
 * @param {string} otherwise what an empty list means when nothing is searched for
 * @param {string} [advice] what to do if a search finds nothing
 */
export const nothing = (otherwise, advice = '') => (byId('search').value.trim() ? `Nothing matches the search. ${advice}` : otherwise);

document.addEventListener('click', ({ target }) => {
  const id = target instanceof HTMLElement && target.dataset.card;
  if (!id) return;
  if (!expanded.delete(id)) expanded.add(id);
  redraw.get(id)?.();
});
