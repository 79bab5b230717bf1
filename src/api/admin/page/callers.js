// The lists of callers.

import { callerCell, nothing, showCard } from './card.js';
import { counted, number, span } from './format.js';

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
export function showCallers({ callers, fleet, now }) {
  const blind = fleet.replicas.filter((replica) => !replica.tracksCallers).length;
  const isOff = blind === fleet.replicas.length;
  const remark = blind > 0 && !isOff ? `${WINDOW}, less ${counted(blind, 'replica')} with --top-size 0` : WINDOW;
  const none = (/** @type {string} */ text) => (isOff ? 'Callers are not tracked: --top-size is 0.' : nothing(text));
  /**
   * @param {keyof Status['callers']} id
   * @param {string} title
   * @param {Column[]} figures
   * @param {Partial<CallerCard>} more
   */
  const show = (id, title, figures, more) => {
    const key = (/** @type {Caller} */ caller) => [caller.domain, caller.descriptor];
    showCard({ id, title, remark, key, caller: (caller) => caller, columns: [WHO, ...figures], ...more }, callers[id]);
  };
  show('denied', 'Most denied', [CALLS, DENIED], { empty: none('Nobody has been denied.') });
  show('busiest', 'Busiest', [CALLS, DENIED], { empty: none('No calls.') });
  show('unmatched', 'Matched no rule', [CALLS], { empty: none('None.') });
  show('waived', 'Over a limit, but let through', [CALLS, ['Over', 'figure', DENIED[2]]], {
    remark: `by a shadow or another quota; ${remark}`,
  });
  const blockLeft = (/** @type {Caller} */ { standing }) => span(((standing?.blockedUntil ?? now) - now) / 1e6);
  show('blocked', 'Blocked', [DENIED, ['Ends in', 'figure long', blockLeft]], {
    remark: `as of each one’s latest call; ${remark}`,
  });
  show('tenants', 'Fair shares', [CALLS, DENIED, ['Held to', 'figure', share]], {
    remark: `a bucket’s share is the cost in each period; ${remark}`,
  });
}

/** @param {Caller} caller */
function share({ standing }) {
  return typeof standing?.share === 'number' ? number(standing.share) : '–';
}
