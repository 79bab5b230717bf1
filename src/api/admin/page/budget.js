// Describes one limit and the state of its budget.

import { make } from './dom.js';
import { number, separated, span } from './format.js';

/** @param {ExplainedLimit} limit */
export function limitTitle({ name, words, overridden, overriddenForOwner, shadow }) {
  const tags = [overridden && (overriddenForOwner ? 'overridden for its owner' : 'overridden'), shadow && 'shadow'];
  return [make('b', '', name), ` ${separated(words)}`, ...tags.map((tag) => tag && make('span', 'tag warn', tag))];
}

/**
 * `remaining` includes the credit, unless an override of 0 keeps that from being spent.
 * @param {BudgetState} state
 */
export const ownLeft = ({ remaining, credit }) => Math.max(remaining - credit, 0);

/** @param {BudgetState} state */
export function creditFact({ remaining, credit }) {
  return credit > 0 && `${number(credit)} of credit left${remaining < credit ? ', which cannot be spent under the override of 0' : ''}`;
}

/**
 * @param {ExplainedLimit} limit
 * @param {BudgetState} state
 */
export function factsOf({ cost, shadow, granted }, state) {
  const wait = state.retryAfter === null ? 'at any time' : `for ${span(Number.parseFloat(state.retryAfter))}`;
  const facts = [
    `${number(ownLeft(state))} of ${number(state.limit)} left`,
    creditFact(state),
    state.used > state.limit && `${number(state.used)} used`,
    !state.allowed && cost > 0 && `${shadow ? 'would deny' : 'denies'} a cost of ${number(cost)} ${wait}`,
    state.blockedSeconds && `blocked for ${span(state.blockedSeconds)}`,
    state.paused && 'a settle has paused it',
    state.resetSeconds > 0 && `full again in ${span(state.resetSeconds)}`,
    granted && `${number(granted)} of the limit is granted`,
    state.proratedFrom && `a short window: a whole one has ${number(state.proratedFrom)}`,
    state.ceiling && `adapted, from at most ${number(state.ceiling)}`,
    state.share !== undefined && `this tenant’s share is ${number(state.share)} a period`,
    state.overShare && 'this tenant has had its share',
  ];
  return facts.filter(Boolean).join('; ');
}
