// Fills the status page. Everything shown goes in as text, never as markup.

/** @typedef {{ name: string, words: string }} Limit */
/** @typedef {'allowed' | 'denied' | 'shadowDenied' | 'degraded'} Result */
/** @typedef {{ domain: string, rule: string, at: string, limits: Limit[] } & Record<Result, number>} Rule */
/**
 * @typedef {object} Status
 * @property {string} version
 * @property {{ kind: string, up: boolean, replicas: number }} store
 * @property {{ ageSeconds: number | null, hash: string | null, reloadError: string | null, rules: number }} policy
 * @property {Rule[]} rules
 */
/** @typedef {{ domain: string, descriptor: string, calls: number, denied: number }} Caller */
/**
 * @typedef {object} Budget
 * @property {{ limit: number, remaining: number, resetSeconds: number } | null} state
 * @property {string | null} storeError
 * @property {string | null} redisKey
 * @property {boolean} overridden
 */
/**
 * @typedef {object} Explained
 * @property {string} descriptor
 * @property {{ entry: string, rule: string, at: string }[]} levels
 * @property {string | null} reason
 * @property {(Limit & Budget)[]} limits
 */

const REFRESH_MS = 2000;
const CALLERS_SHOWN = 10;
/** @type {Result[]} */
const RESULTS = ['allowed', 'denied', 'shadowDenied', 'degraded'];

/** @param {string} id */
const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** @param {string} text */
const code = (text) => make('code', '', text);

/**
 * @param {string} path
 * @param {object} [body]
 */
async function ask(path, body) {
  const reply = await fetch(path, body && { method: 'POST', body: JSON.stringify(body) });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.detail);
  return answer;
}

/** @param {number} seconds */
function span(seconds) {
  if (seconds < 120) return `${Math.ceil(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} d`;
}

/**
 * @param {string} id
 * @param {boolean} good
 * @param {string} text
 */
function badge(id, good, text) {
  Object.assign(byId(id), { className: `badge ${good ? 'good' : 'bad'}`, textContent: text });
}

/** @param {string | null} text */
function alarm(text) {
  Object.assign(byId('alarm'), { hidden: !text, textContent: text });
}

/** @param {Status} status */
function showHealth({ version, store, policy }) {
  byId('version').textContent = version;
  const replicas = `${store.replicas} replica${store.replicas === 1 ? '' : 's'}`;
  const redis = store.up ? `Redis is up, ${replicas}` : 'Redis is down';
  badge('store', store.up, store.kind === 'memory' ? 'Budgets in memory' : redis);
  const age = policy.ageSeconds === null ? 'No policy yet' : `Policy ${policy.hash} loaded ${span(policy.ageSeconds)} ago`;
  badge('policy', policy.ageSeconds !== null && !policy.reloadError, age);
  alarm(policy.reloadError && `The last reload failed: ${policy.reloadError}`);
}

/** @type {{ at: number, rules: Map<string, Rule> }} */
let before = { at: 0, rules: new Map() };

/** @param {Status} status */
function showRules({ rules, policy }) {
  const seconds = (performance.now() - before.at) / 1000;
  /** @param {Rule} rule */
  const name = (rule) => JSON.stringify([rule.domain, rule.rule]);
  const rows = rules.map((rule) => {
    const earlier = before.rules.get(name(rule));
    const rates = RESULTS.map((result) => {
      const rate = earlier ? Math.max(rule[result] - earlier[result], 0) / seconds : 0;
      const text = earlier ? rate.toLocaleString('en', { maximumFractionDigits: rate < 10 ? 1 : 0 }) : '…';
      return make('td', `figure ${rate === 0 ? 'faint' : result === 'allowed' ? '' : 'bad'}`, text);
    });
    const limits = rule.limits.map((limit) => make('div', '', make('b', '', limit.name), ` ${limit.words}`));
    const where = make('td', '', code(rule.rule), make('div', 'faint', rule.at));
    const what = make('td', '', ...(limits.length ? limits : ['unlimited']));
    return make('tr', '', make('td', '', rule.domain), where, what, ...rates);
  });
  byId('rules').replaceChildren(...rows);
  byId('shown').textContent = rules.length < policy.rules ? `the busiest ${rules.length} of ${policy.rules}` : '';
  before = { at: performance.now(), rules: new Map(rules.map((rule) => [name(rule), rule])) };
}

/**
 * @param {string} id
 * @param {Caller[]} callers
 * @param {'calls' | 'denied'} figure
 */
function showCallers(id, callers, figure) {
  const rows = callers.slice(0, CALLERS_SHOWN).map((caller) => {
    const count = make('td', 'figure', caller[figure].toLocaleString('en'));
    return make('tr', '', make('td', '', caller.domain), make('td', '', code(caller.descriptor)), count);
  });
  const none = make('tr', '', Object.assign(make('td', 'faint', 'None'), { colSpan: 3 }));
  byId(id).replaceChildren(...(rows.length ? rows : [none]));
}

async function refresh() {
  try {
    /** @type {[Status, Record<'denied' | 'busiest' | 'unmatched', Caller[]>]} */
    const [status, top] = await Promise.all([ask('v1/rules?most=200'), ask('v1/top')]);
    showHealth(status);
    showRules(status);
    showCallers('denied', top.denied, 'denied');
    showCallers('busiest', top.busiest, 'calls');
    showCallers('unmatched', top.unmatched, 'calls');
  } catch (error) {
    alarm(`This replica does not answer, so the figures below are old. ${error}`);
  }
  setTimeout(refresh, REFRESH_MS);
}

/** @param {Limit & Budget} limit */
function budgetLine({ name, words, overridden, state, storeError, redisKey }) {
  const left = state && `${state.remaining} of ${state.limit} left`;
  const full = state?.resetSeconds ? `, full in ${span(state.resetSeconds)}` : '';
  const text = ` ${words}${overridden ? ' (overridden)' : ''}: ${left ?? storeError}${full} `;
  return make('div', '', make('b', '', name), text, make('code', 'faint', redisKey ?? ''));
}

/** @param {Explained} explained */
function explanation({ descriptor, levels, reason, limits }) {
  const steps = levels.map(({ entry, rule, at }) =>
    make('div', '', code(entry), ' matches ', code(rule), ' ', make('span', 'faint', at)),
  );
  const outcome = reason ? [make('div', 'bad', `Not limited: ${reason}`)] : limits.map(budgetLine);
  return make('div', '', make('b', '', code(descriptor)), ...steps, ...outcome);
}

/**
 * A backslash makes a space or a comma part of a value.
 * @param {string} text
 */
function readDescriptors(text) {
  /** @param {string} entry */
  const readEntry = (entry) => {
    const [key, ...value] = entry.replace(/\\(.)/g, '$1').split('=');
    return { key, value: value.join('=') };
  };
  const descriptors = text.match(/(?:\\.|\S)+/g) ?? [];
  return descriptors.map((one) => ({ entries: (one.match(/(?:\\.|[^,])+/g) ?? []).map(readEntry) }));
}

byId('explain').addEventListener('submit', async (event) => {
  event.preventDefault();
  const call = { domain: byId('domain').value.trim(), descriptors: readDescriptors(byId('descriptors').value) };
  try {
    /** @type {{ descriptors: Explained[] }} */
    const answer = await ask('v1/explain', call);
    byId('explanation').replaceChildren(...answer.descriptors.map(explanation));
  } catch (error) {
    byId('explanation').replaceChildren(make('div', 'bad', String(error)));
  }
});

await refresh();
