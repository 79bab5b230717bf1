// Shows a sticky banner when the page's figures are out of date.

import { byId } from './dom.js';
import { span } from './format.js';

const OLD_MS = 5000;

// This uses the wall clock, which keeps running while a laptop sleeps.
let freshAt = Date.now();
let hasFigures = false;
let cause = '';

export function markFresh() {
  [freshAt, hasFigures, cause] = [Date.now(), true, ''];
  show();
}

/** @param {string} why */
export function markFailed(why) {
  cause = why;
  show();
}

function show() {
  const age = Date.now() - freshAt;
  const isOld = cause !== '' || age > OLD_MS;
  const what = hasFigures ? `These figures are ${span(age / 1000)} old.` : 'There are no figures yet.';
  document.body.classList.toggle('stale', isOld);
  Object.assign(byId('stale'), { hidden: !isOld, textContent: `${what} ${cause || 'No answer has come.'}` });
}

setInterval(show, 1000);
