// Starts the status page, and keeps it fresh.

import { showAllowances } from './allowances.js';
import { ask, causeOf } from './api.js';
import { showCallers } from './callers.js';
import { byId } from './dom.js';
import { listenForCalls, prepareForm } from './form.js';
import { markFailed, markFresh } from './freshness.js';
import { showHealth } from './health.js';
import { showRules } from './rules.js';
import { showUsage } from './usage.js';

const REFRESH_MS = 2000;
const TYPING_PAUSE_MS = 200;

let timer = 0;
/** Counts the refreshes, so that an answer to an earlier search is dropped. */
let latest = 0;

/** @param {number} delayMs */
function refreshIn(delayMs) {
  clearTimeout(timer);
  timer = setTimeout(refresh, delayMs, ++latest);
}

/** @param {number} turn */
async function refresh(turn) {
  try {
    /** @type {Status} */
    const status = await ask(`v1/status?${new URLSearchParams({ search: byId('search').value })}`);
    if (turn !== latest) return;
    for (const show of [showHealth, showRules, showCallers, showAllowances, showUsage]) show(status);
    prepareForm(status);
    markFresh();
  } catch (error) {
    if (turn !== latest) return;
    markFailed(causeOf(error));
  }
  refreshIn(REFRESH_MS);
}

byId('search').addEventListener('input', () => refreshIn(TYPING_PAUSE_MS));
// Browsers slow a hidden tab's timers, so refresh as soon as the tab is shown again.
document.addEventListener('visibilitychange', () => refreshIn(0));
listenForCalls();
refreshIn(0);
