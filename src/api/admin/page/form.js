// The form that looks up a call or a customer, and the clicks that fill it in.

import { causeOf } from './api.js';
import { showCustomer } from './customer.js';
import { describeDenial } from './denial.js';
import { onOneLine, readAmounts, readEntries, readName, writeAmounts, writeName } from './descriptors.js';
import { byId, update, verdict } from './dom.js';
import { showExplanation } from './explain.js';

/** Stops the refreshes of the answer that is shown. */
let current = new AbortController();
/** @type {Element | null} The row whose answer has the focus. */
let opener = null;
/** @type {Status['realValues']} */
let realValues = {};

/** @param {(signal: AbortSignal) => void} start throws if the form cannot be read */
function replaceAnswer(start) {
  current.abort();
  current = new AbortController();
  getSelection()?.removeAllRanges();
  for (const id of ['denial', 'explanation', 'customer']) update(byId(id));
  try {
    start(current.signal);
  } catch (error) {
    update(byId('explanation'), verdict('bad', causeOf(error)));
  }
}

/**
 * @param {string[]} descriptors
 * @param {LastDenial} [lastDenial]
 */
function explain(descriptors, lastDenial) {
  replaceAnswer((signal) => {
    if (lastDenial) update(byId('denial'), ...describeDenial(lastDenial));
    const cost = byId('cost').value || undefined;
    const name = byId('limit').value.trim();
    const call = {
      domain: readName(byId('domain').value),
      name: name || undefined,
      descriptors: descriptors.map((text) => ({ entries: name && !text ? [] : readEntries(text), cost })),
      amounts: readAmounts(byId('amounts').value),
    };
    showExplanation(call, lastDenial, signal);
  });
}

/** @param {string[]} descriptors */
function lookUpCustomer(descriptors) {
  replaceAnswer((signal) => {
    if (descriptors.length !== 1) throw new Error('Name the customer on one line, as in org=acme.');
    showCustomer({ domain: readName(byId('domain').value), entries: readEntries(descriptors[0]) }, signal);
  });
}

/** @param {string} descriptor */
function withRealValues(descriptor) {
  const escape = (/** @type {string} */ value) => value.replace(/[,\\]/g, '\\$&');
  return Object.entries(realValues).reduce((text, [shown, real]) => text.replaceAll(`=${escape(shown)}`, () => `=${escape(real)}`), descriptor);
}

/** @param {Event} event */
function explainRow(event) {
  const row = event.target instanceof Element && event.target.closest('tr[data-call]');
  // A click that ends a drag is for selecting text.
  if (!(row instanceof HTMLElement) || (event.type === 'click' && getSelection()?.toString())) return;
  event.preventDefault();
  /** @type {Call} */
  const { domain, descriptor, limit = '', lastDenial } = JSON.parse(decodeURIComponent(row.dataset.call ?? ''));
  const fields = {
    domain: writeName(domain),
    descriptors: onOneLine(withRealValues(descriptor)),
    limit,
    cost: lastDenial && lastDenial.cost !== 1 ? String(lastDenial.cost) : '',
    amounts: writeAmounts(lastDenial?.amounts ?? {}),
  };
  for (const [id, value] of Object.entries(fields)) byId(id).value = value;
  explain([fields.descriptors], lastDenial);
  opener = row.querySelector('[role=button]');
  byId('answer').focus({ preventScroll: true });
  byId('explain').scrollIntoView();
}

/**
 * Takes what the form needs from a status. The domain defaults to the busiest rule's, unless the user has typed one.
 * @param {Status} status
 */
export function prepareForm(status) {
  realValues = status.realValues;
  byId('domain').defaultValue ||= status.rules.rows[0]?.domain ?? '';
}

export function listenForCalls() {
  const form = /** @type {HTMLFormElement} */ (document.getElementById('call'));
  form.addEventListener('submit', (event) => {
    event.preventDefault();
    // Text that is copied from a table ends in a tab.
    const lines = byId('descriptors').value.split('\n').map((line) => line.replace(/\t+$/, ''));
    const show = event.submitter?.id === 'show-customer' ? lookUpCustomer : explain;
    show(lines.filter((line) => line.trim()));
  });
  byId('descriptors').addEventListener('keydown', (event) => {
    if (event.key !== 'Enter' || event.shiftKey) return;
    event.preventDefault();
    form.requestSubmit();
  });
  document.addEventListener('click', explainRow);
  document.addEventListener('keydown', (event) => {
    if (event.key === 'Enter' || event.key === ' ') explainRow(event);
    if (event.key === 'Escape' && opener instanceof HTMLElement && byId('explain').matches(':focus-within')) opener.focus();
  });
}
