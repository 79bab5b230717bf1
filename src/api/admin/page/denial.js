// Says what a listed caller was told the last time that it was denied.

import { make, note, verdict } from './dom.js';
import { dateTime, number, span } from './format.js';

/** @type {Record<string, string>} */
const REASONS = {
  blocked: 'The caller was blocked.',
  over_share: 'The tenant had had its share of the pool.',
  paused: 'A settle had paused the budget.',
  no_price: 'The price table had no row for the call.',
  max_delay: 'The wait in the queue would have been longer than max_delay.',
  deadline: 'The wait in the queue would have passed the caller’s deadline.',
  max_held: 'The replica had no room for another waiting call.',
  store_failure: 'The store gave no answer, so the replica decided without it.',
};

/** @param {LastDenial} denial */
export function describeDenial({ at, name, reason, charge, remaining, retryAfter, hasOwnLimit }) {
  const why = REASONS[reason] ?? `The call cost ${number(charge)}, and ${number(remaining ?? 0)} was left.`;
  const wait = retryAfter === null ? 'No wait would admit it.' : `It was told to retry in ${span(retryAfter / 1e6)}.`;
  return [
    verdict('bad', `Last denied at ${dateTime(at / 1000)}, by ${name}`),
    make('p', '', `${why} ${wait}`),
    hasOwnLimit && note('The call came with a limit of its own, which the explanation below leaves out.'),
    make('h3', '', 'If it sent the same call now'),
  ];
}
