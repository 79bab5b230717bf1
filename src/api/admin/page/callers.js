// The lists of callers.

import { callerCell, nothing, showCard } from './card.js';
import { code, make, note } from './dom.js';
import { counted, number, span } from './format.js';
import { callerGaps, fleetGap, oldReading } from './replicas.js';

/** @typedef {import('./card.js').Card<Caller>} CallerCard */
/** @typedef {CallerCard['columns'][number]} Column */

const WINDOW = 'last 5 minutes';
/** @type {Column} */
const WHO = ['Caller', '', (caller) => callerCell(caller.descriptor, caller.domain)];
/** @type {Column} */
const CALLS = ['Calls', 'figure', (caller) => number(caller.calls)];
/** @type {Column} */
const DENIED = ['Denied', 'figure', (caller) => number(caller.denied)];

/** @param {Status} status */
export function showCallers(status) {
  const { callers, fleet, now } = status;
  const isOff = fleet.replicas.every((replica) => !replica.tracksCallers);
  const gaps = isOff ? [] : callerGaps(fleet);
  const none = (/** @type {string} */ text) =>
    isOff ? 'Callers are not tracked: --top-size is 0.' : nothing(text, 'This list has only the heaviest callers, so look others up at the top of the page.');
  /**
   * @param {CallerList} id
   * @param {string} title
   * @param {Column[]} figures
   * @param {Partial<CallerCard>} more
   */
  const show = (id, title, figures, more) => {
    const key = (/** @type {Caller} */ caller) => [caller.domain, caller.descriptor];
    const caller = (/** @type {Caller} */ { domain, descriptor, lastDenial }) => ({ domain, descriptor, lastDenial });
    showCard({ id, title, remark: WINDOW, gaps, key, caller, columns: [WHO, ...figures], ...more }, callers[id]);
  };
  const denials = callers.limits.rows.reduce((sum, limit) => sum + limit.denied, 0);
  const nobody = denials > 0 ? `No caller stands out among ${counted(denials, 'denial')}.` : 'Nobody has been denied.';
  show('denied', 'Most denied', [CALLS, DENIED], { empty: none(nobody) });
  show('busiest', 'Busiest', [CALLS, DENIED], { empty: none('No call has matched a rule.') });
  show('unmatched', 'Matched no rule', [CALLS], { empty: none('None.') });
  show('waived', 'Over a limit, but let through', [CALLS, ['Over', 'figure', DENIED[2]]], {
    remark: `by a shadow or another quota; ${WINDOW}`,
  });
  const blockLeft = (/** @type {Caller} */ { standing }) =>
    [span(((standing?.blockedUntil ?? now) - now) / 1e6), oldReading(standing?.at ?? now, now)];
  show('blocked', 'Blocked', [DENIED, ['Ends in', 'figure long', blockLeft]], {
    remark: undefined,
    gaps: [
      'This lists the blocks that the running replicas have seen since they started.',
      callers.omitsBlocked && 'More callers are blocked than it has room for.',
      ...gaps,
    ],
  });
  show('tenants', 'Fair shares', [CALLS, DENIED, ['Held to', 'figure', share]], {
    remark: `a bucket’s share is the cost in each period; ${WINDOW}`,
  });
  showLimits(status);
}

/** @param {Status} status */
function showLimits({ callers, fleet }) {
  const denied = (/** @type {TopLimit} */ { denied, degradedDenied }) =>
    denied > 0 ? [make('b', 'bad', number(denied)), degradedDenied > 0 && note(`${number(degradedDenied)} without the store`)] : '0';
  /** @type {import('./card.js').Card<TopLimit>} */
  const card = {
    id: 'limits',
    title: 'Calls over each limit',
    remark: WINDOW,
    gaps: [fleetGap(fleet)],
    key: (limit) => [limit.domain, limit.name],
    columns: [
      ['Limit', '', (limit) => [code(limit.name), note(limit.domain)]],
      ['Denied', 'figure long', denied],
      ['Let through', 'figure', (limit) => number(limit.waived)],
    ],
  };
  showCard(card, callers.limits);
}

/** @param {Caller} caller */
function share({ standing }) {
  return typeof standing?.share === 'number' ? number(standing.share) : '–';
}
