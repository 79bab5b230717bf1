// The badges, and the alarms about this replica and its stores.

import { alarm, byId, make, note, update } from './dom.js';
import { counted, span } from './format.js';
import { fleetAlarms, fleetBadge, showReplicas } from './replicas.js';

/** @type {Record<string, string>} */
const KINDS = { redis: 'Redis', postgres: 'PostgreSQL', memory: 'Memory' };

/**
 * What a limit does while its store is in trouble, and how alarming that is.
 * @type {Record<Trouble['state'], Record<FailureAnswer, [string, string]>>}
 */
export const EFFECTS = {
  down: {
    closed: ['refusing every call', 'bad'],
    open: ['admitting all but budgets known to be spent', 'warn'],
    local: ['limiting on each replica’s share', 'warn'],
    error: ['answering with errors, so the proxy decides', 'bad'],
  },
  full: {
    closed: ['refusing new callers', 'bad'],
    open: ['limiting new callers on each replica’s share', 'warn'],
    local: ['limiting new callers on each replica’s share', 'warn'],
    error: ['limiting new callers on each replica’s share', 'warn'],
  },
};

/** @param {Status} status */
export function showHealth(status) {
  const { stores, policy, fleet } = status;
  const storeName = (/** @type {Store} */ store) => KINDS[store.kind] + (stores.length > 1 ? ` (${store.name})` : '');
  const ofStores = stores.map((store) => {
    const text = `${storeName(store)} is ${store.trouble?.state ?? 'up'}`;
    const inMemory = stores.length > 1 ? storeName(store) : 'Budgets in memory';
    return badge(!store.trouble, store.kind === 'memory' ? inMemory : text);
  });
  const loaded = policy.ageSeconds === null ? 'No policy yet' : `Policy ${policy.hash}, ${span(policy.ageSeconds)} old`;
  const isAgreed = fleet.replicas.every((replica) => replica.isSilent || replica.policyHash === policy.hash);
  const ofPolicy = badge(Boolean(policy.hash) && !policy.reloadError && isAgreed, loaded);
  const ofUser = !status.hasAllDomains && make('span', 'badge faint', 'Only your domains');
  update(byId('badges'), ...ofStores, ofPolicy, ofUser, fleetBadge(fleet));
  const own = fleet.replicas.length > 1 ? ` on ${fleet.replicas.find((replica) => replica.id === fleet.ownId)?.name}, which serves this page` : '';

  update(
    byId('alarms'),
    ...stores.map((store) => store.trouble && storeAlarm(storeName(store), store.trouble)),
    ...stores.map((store) => store.secondsSinceLoss !== null && lossAlarm(storeName(store), store.secondsSinceLoss)),
    !policy.hash && alarm('bad', 'No policy has arrived.', 'Until one does, this replica answers every call with an error.'),
    ...(policy.reloadError?.split('\n') ?? []).map((line) => alarm('bad', `The last reload failed${own}.`, line)),
    policy.callersError && alarm('bad', `The callers file is refused${own}.`, policy.callersError),
    ...fleetAlarms(fleet),
  );
  showReplicas(status);
}

/**
 * @param {boolean} isGood
 * @param {string} text
 */
const badge = (isGood, text) => make('span', `badge ${isGood ? 'good' : 'bad'}`, text);

/**
 * @param {string} name
 * @param {Trouble} trouble
 */
function storeAlarm(name, { state, cause, remedy, seconds, limits }) {
  const effects = Object.entries(EFFECTS[state]).flatMap(([answer, [words]]) => {
    const count = limits[/** @type {FailureAnswer} */ (answer)];
    return count ? [`${counted(count, `“${answer}” limit`)}: ${words}.`] : [];
  });
  const scope = 'If only one of several nodes has failed, this holds for its budgets alone.';
  const title = `${name} has been ${state} for ${span(seconds)}, as this replica sees it.`;
  const element = alarm('bad', title, cause, remedy && `Remedy: ${remedy}.`, ...effects);
  element.append(note(`Search for an answer, such as closed, to list its rules. ${scope}`));
  return element;
}

/**
 * @param {string} name
 * @param {number} seconds
 */
function lossAlarm(name, seconds) {
  return alarm('warn', `${name} lost data ${span(seconds)} ago.`, 'It came back empty or older, so budgets admit again what they had spent.');
}
