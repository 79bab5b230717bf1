// Explains one call, and keeps the explanation fresh.

import { ask, causeOf } from './api.js';
import { readAmounts, readEntries } from './descriptors.js';
import { byId, code, make, note, update } from './dom.js';
import { dateTime, number, separated, span } from './format.js';

const REFRESH_MS = 2000;

/** The call being explained. An answer about any other is dropped. */
let current = {};

/** @param {string[]} descriptors */
function start(descriptors) {
  getSelection()?.removeAllRanges();
  try {
    const cost = byId('cost').value || undefined;
    const name = byId('limit').value.trim();
    current = {
      domain: byId('domain').value.trim(),
      name: name || undefined,
      descriptors: descriptors.map((text) => ({ entries: name && !text ? [] : readEntries(text), cost })),
      amounts: readAmounts(byId('amounts').value),
    };
  } catch (error) {
    current = {};
    update(byId('explanation'), verdict('bad', causeOf(error)));
    return;
  }
  update(byId('explanation'), verdict('', 'Reading…'));
  void follow(current);
}

/** @param {object} call */
async function follow(call) {
  if (call !== current) return;
  const shown = await ask('v1/explain', { body: call }).then(describe, (error) => [verdict('bad', causeOf(error))]);
  if (call !== current) return;
  update(byId('explanation'), ...shown);
  setTimeout(follow, REFRESH_MS, call);
}

/**
 * @param {string} level
 * @param {string} text
 */
const verdict = (level, text) => make('p', `verdict ${level}`, text);

/** @param {Explanation} explanation */
function describe(explanation) {
  const inexact = explanation.descriptors.find((descriptor) => descriptor.inexact)?.inexact;
  if (inexact) return [verdict('warn', `This caller cannot be looked up: ${inexact}.`), note('Type the real value in its place.')];
  return [...headline(explanation), ...explanation.descriptors.map(descriptorBlock)];
}

/** @param {Explanation} explanation */
function headline({ allowed, retryAfter, deniedBy, waived, descriptors }) {
  const asOf = `As of ${dateTime(Date.now())}.`;
  if (allowed === null) {
    if (descriptors.length > 0 && descriptors.every((descriptor) => descriptor.limits.length > 0 && descriptor.limits.every((limit) => limit.state))) {
      return [verdict('warn', 'The limit depends on the rest of the descriptor'), note(asOf)];
    }
    const hasLimits = descriptors.some((descriptor) => descriptor.limits.length > 0);
    return [verdict('warn', hasLimits ? 'Unknown: a budget cannot be read' : 'No policy has arrived'), note(asOf)];
  }
  if (waived) return [verdict('warn', `Allowed under --shadow, though ${deniedBy} would deny it`), note(asOf)];
  if (descriptors.every((descriptor) => descriptor.rule === null)) return [verdict('warn', 'No rule matches, so nothing limits this call'), note(asOf)];
  if (allowed) return [verdict('good', 'Allowed'), note(asOf)];
  if (retryAfter === null) return [verdict('bad', `Denied by ${deniedBy}: this cost never fits`), note(asOf)];
  const seconds = Number.parseFloat(retryAfter);
  const when = `That is at ${dateTime(Date.now() + seconds * 1000)}, or Retry-After: ${Math.ceil(seconds)}.`;
  return [verdict('bad', `Denied by ${deniedBy}: retry in ${span(seconds)}`), note(`${when} ${asOf}`)];
}

/** @param {Explained} explained */
function descriptorBlock({ descriptor, levels, reason, limits, advice = [] }) {
  const steps = levels.map(({ entry, rule, at }) => note(code(entry), ' matches ', code(rule), ` at ${at}`));
  const remarks = [...advice];
  if (/\s(,|$)/.test(descriptor)) remarks.push('a value ends in a space, which makes it another caller');
  if (/\s[^\s,=]+=/.test(descriptor)) remarks.push('a space is part of a value: give each descriptor its own line');
  return make(
    'div',
    'explained',
    make('b', '', code(descriptor)),
    ...steps,
    reason && make('p', 'warn', `Not limited: ${reason}`),
    ...limits.map(limitBlock),
    ...remarks.map((remark) => make('p', 'warn', `Note: ${remark}`)),
  );
}

/** @param {ExplainedLimit} limit */
function limitBlock(limit) {
  const { name, words, overridden, overriddenForOwner, state, storeError, redisKey } = limit;
  const title = [make('b', '', name), ` ${separated(words)}`, overridden && make('span', 'tag warn', overriddenForOwner ? 'overridden for its owner' : 'overridden')];
  const level = state?.allowed ? '' : state && !limit.shadow ? 'bad' : 'warn';
  const facts = state ? factsOf(limit, state).join('; ') : `Cannot be read: ${storeError}`;
  return make('p', '', ...title, make('div', level, facts), redisKey && note(code(redisKey)));
}

/**
 * @param {ExplainedLimit} limit
 * @param {BudgetState} state
 */
function factsOf({ cost, shadow, granted }, state) {
  const wait = state.retryAfter === null ? 'at any time' : `for ${span(Number.parseFloat(state.retryAfter))}`;
  const facts = [
    `${number(state.remaining)} of ${number(state.limit)} left`,
    state.used > state.limit && `${number(state.used)} used`,
    !state.allowed && `${shadow ? 'would deny' : 'denies'} a cost of ${number(cost)} ${wait}`,
    state.blockedSeconds && `blocked for ${span(state.blockedSeconds)}`,
    state.resetSeconds > 0 && `full again in ${span(state.resetSeconds)}`,
    granted && `${number(granted)} of the limit is granted`,
    state.proratedFrom && `a short window: a whole one has ${number(state.proratedFrom)}`,
    state.ceiling && `adapted, from at most ${number(state.ceiling)}`,
    state.share !== undefined && `this tenant’s share is ${number(state.share)} a period`,
    state.overShare && 'this tenant has had its share',
  ];
  return facts.filter(Boolean);
}

/** @param {Event} event */
function explainRow({ target }) {
  const row = target instanceof Element && target.closest('tr[data-descriptor]');
  // A click that ends a drag is for selecting text.
  if (!(row instanceof HTMLElement) || getSelection()?.toString()) return;
  const { domain = '', descriptor = '', limit = '' } = row.dataset;
  byId('domain').value = domain;
  byId('descriptors').value = descriptor;
  byId('limit').value = limit;
  start([descriptor]);
  byId('explain').scrollIntoView();
}

/**
 * Defaults the domain field to the busiest rule's domain, unless the user has typed in it.
 * @param {Status} status
 */
export function suggestDomain({ rules }) {
  byId('domain').defaultValue ||= rules.rows[0]?.domain ?? '';
}

export function listenForCalls() {
  const form = /** @type {HTMLFormElement} */ (document.getElementById('call'));
  form.addEventListener('submit', (event) => {
    event.preventDefault();
    // Text that is copied from a table ends in a tab.
    const lines = byId('descriptors').value.split('\n').map((line) => line.replace(/\t+$/, ''));
    start(lines.filter((line) => line.trim()));
  });
  byId('descriptors').addEventListener('keydown', (event) => {
    if (event.key !== 'Enter' || event.shiftKey) return;
    event.preventDefault();
    form.requestSubmit();
  });
  document.addEventListener('click', explainRow);
  document.addEventListener('keydown', (event) => event.key === 'Enter' && explainRow(event));
}
