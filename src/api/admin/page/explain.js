// Explains one call, and keeps the explanation fresh.

import { follow } from './api.js';
import { factsOf, limitTitle } from './budget.js';
import { byId, code, make, note, update, verdict } from './dom.js';
import { dateTime, span } from './format.js';

const REFRESH_MS = 2000;

/**
 * @param {{ name?: string }} call
 * @param {LastDenial | undefined} lastDenial
 * @param {AbortSignal} signal
 */
export function showExplanation(call, lastDenial, signal) {
  const show = (/** @type {Child[]} */ ...children) => update(byId('explanation'), ...children);
  show(verdict('', 'Reading…'));
  void follow(
    'v1/explain',
    { body: call, intervalMs: REFRESH_MS, signal },
    (/** @type {Explanation} */ explanation) => {
      const inexact = explanation.descriptors.find((descriptor) => descriptor.inexact)?.inexact;
      if (inexact) return show(verdict('warn', `This caller cannot be looked up: ${inexact}.`), note('Type the real value in its place.'));
      const [level, text, detail] = headline(explanation, call.name, lastDenial);
      // The figures would be those of only one of the rules that share the budget.
      const blocks = dependsOnCall(explanation) ? [] : explanation.descriptors.map(descriptorBlock);
      show(verdict(level, text), note(`${detail ?? ''} As of ${dateTime(Date.now())}.`), ...blocks);
    },
    (cause) => show(verdict('bad', cause)),
  );
}

/**
 * Whether every budget was read and yet there is no verdict, because an owner's limit depends on entries such as its plan.
 * @param {Explanation} explanation
 */
function dependsOnCall({ allowed, descriptors }) {
  const limits = descriptors.flatMap((descriptor) => descriptor.limits);
  return allowed === null && limits.length > 0 && limits.every((limit) => limit.state);
}

/**
 * Returns a level, the verdict and perhaps a detail. Only a whole call that passes, and has not just been denied, is green.
 * @param {Explanation} explanation
 * @param {string | undefined} onlyLimit
 * @param {LastDenial | undefined} lastDenial
 * @returns {[string, string, string?]}
 */
function headline(explanation, onlyLimit, lastDenial) {
  const { allowed, retryAfter, deniedBy, waived, wasDenied, descriptors } = explanation;
  const limits = descriptors.flatMap((descriptor) => descriptor.limits);
  if (allowed === null) {
    if (limits.length === 0) return ['warn', 'No policy has arrived'];
    if (dependsOnCall(explanation)) return ['warn', 'The limit depends on the rest of the descriptor', 'Give all of it, or press Show the customer.'];
    return ['warn', 'Unknown: a budget cannot be read', 'Meanwhile each limit answers as its row under Rules says.'];
  }
  if (waived) return ['warn', `Allowed under --shadow, though ${deniedBy} would deny it`];
  if (lastDenial?.hasOwnLimit && allowed) return ['warn', 'Unknown: it depends on the caller’s own limit'];
  if (descriptors.every((descriptor) => descriptor.rule === null)) return ['warn', 'No rule matches, so nothing limits this call'];
  if (allowed && onlyLimit) return ['', `Allowed by ${onlyLimit}`, 'The call’s other limits were not read.'];
  if (allowed) return lastDenial || wasDenied ? ['warn', 'Allowed at this moment'] : ['good', 'Allowed'];
  if (retryAfter === null) {
    const hasNoPrice = limits.some((limit) => limit.noPrice && limit.name === deniedBy);
    return ['bad', `Denied by ${deniedBy}: ${hasNoPrice ? 'this call has no price' : 'this call costs more than the limit ever allows'}`];
  }
  const seconds = Number.parseFloat(retryAfter);
  return ['bad', `Denied by ${deniedBy}: retry in ${span(seconds)}`, `That is at ${dateTime(Date.now() + seconds * 1000)}, or Retry-After: ${Math.ceil(seconds)}.`];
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
  const { state, storeError, redisKey, noPrice } = limit;
  const level = state?.allowed ? '' : state && !limit.shadow ? 'bad' : 'warn';
  const facts = state ? factsOf(limit, state) : noPrice ? 'It has no price for this call.' : `Cannot be read: ${storeError}`;
  return make('p', '', ...limitTitle(limit), make('div', level, facts), redisKey && note(code(redisKey)));
}
