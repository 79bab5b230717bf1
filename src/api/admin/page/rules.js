// The rules, with the fleet's rates.

import { nothing, showCard } from './card.js';
import { code, make, note } from './dom.js';
import { rate, separated } from './format.js';
import { EFFECTS } from './health.js';
import { plot } from './plot.js';
import { fleetGap } from './replicas.js';

/** @param {Status} status */
export function showRules({ rules, stores, policy, fleet }) {
  const isPartial = fleet.replicas.some((replica) => replica.omitsRules);
  /** @type {import('./card.js').Card<Rule>} */
  const card = {
    id: 'rules',
    title: 'Rules',
    remark: 'busiest now first',
    gaps: [isPartial && 'So many rules are busy that the rates of the quietest may be too low.', fleetGap(fleet)],
    key: (rule) => [rule.domain, rule.rule, rule.namesakes],
    empty: policy.hash ? nothing('The policy has no rules.') : 'No policy has arrived.',
    columns: [
      ['Rule', '', nameCell],
      ['Limits', '', (rule) => limitsCell(rule, stores)],
      ['Last 3 minutes', 'plot', (rule) => plot(rule.rates)],
      ['Allowed/s', 'figure', ({ rates }) => figure(rates.now.allowed + rates.now.degradedAllowed, '')],
      ['Denied/s', 'figure', ({ rates }) => figure(rates.now.denied + rates.now.degradedDenied, 'bad')],
      ['Let through/s', 'figure', ({ rates }) => figure(rates.now.waived, 'warn')],
      ['Without the store', 'figure', degradedCell],
    ],
  };
  showCard(card, rules);
}

/**
 * @param {number} perSecond
 * @param {string} className
 */
const figure = (perSecond, className) => (perSecond > 0 ? make('b', className, rate(perSecond)) : '0');

/** @param {Rule} rule */
function nameCell({ domain, rule, at, quota }) {
  return [code(rule), quota && make('span', 'tag warn', 'quota'), note(at ? `${domain} · ${at}` : domain)];
}

/**
 * @param {Rule} rule
 * @param {Store[]} stores
 */
function limitsCell({ limits }, stores) {
  if (!limits) return note('not in this replica’s policy');
  if (limits.length === 0) return 'unlimited';
  return limits.map(({ name, words, shadow, store, onFailure }) => {
    const trouble = !shadow && stores.find((candidate) => candidate.name === store)?.trouble;
    const [effect, level] = trouble ? EFFECTS[trouble.state][onFailure] : [];
    const mark = shadow && make('span', 'tag warn', 'shadow');
    return make('div', '', make('b', '', name), ` ${separated(words)}`, mark, level && make('div', level, `Now ${effect}`));
  });
}

/** @param {Rule} rule */
function degradedCell({ rates: { now } }) {
  const admitted = now.degradedAllowed > 0 && make('div', 'warn', `${rate(now.degradedAllowed)} let in`);
  const refused = now.degradedDenied > 0 && make('div', 'bad', `${rate(now.degradedDenied)} refused`);
  return admitted || refused ? [admitted, refused] : '0';
}
