// The badges, the alarms and the list of replicas.

import { showCard } from './card.js';
import { byId, code, make, note, update } from './dom.js';
import { counted, number, rate, span } from './format.js';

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
  const silent = fleet.replicas.filter((replica) => replica.isSilent).length;
  const unwell = fleet.replicas.filter((replica) => !replica.isSilent && replica.troubles.length > 0).length;
  const replicas = [counted(fleet.replicas.length, 'replica'), unwell && `${unwell} unwell`, silent && `${silent} silent`].filter(Boolean).join(', ');
  update(byId('badges'), ...ofStores, badge(Boolean(policy.hash) && !policy.reloadError, loaded), badge(unwell + silent === 0, replicas));

  update(
    byId('alarms'),
    ...stores.map((store) => store.trouble && storeAlarm(storeName(store), store.trouble)),
    ...stores.map((store) => store.secondsSinceLoss !== null && lossAlarm(storeName(store), store.secondsSinceLoss)),
    !policy.hash && alarm('bad', 'No policy has arrived.', 'Until one does, this replica answers every call with an error.'),
    ...(policy.reloadError?.split('\n') ?? []).map((line) => alarm('bad', 'The last reload failed.', line)),
    policy.callersError && alarm('bad', 'The callers file is refused.', policy.callersError),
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
 * @param {string} level
 * @param {string} title
 * @param {(string | null)[]} lines
 */
function alarm(level, title, ...lines) {
  return make('div', `alarm ${level}`, make('b', '', title), ...lines.map((line) => line && make('p', '', line)));
}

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

/** @param {Status['fleet']} fleet */
function fleetAlarms({ replicas, sharing, error }) {
  const speaking = replicas.filter((replica) => !replica.isSilent);
  const shadows = speaking.filter((replica) => replica.shadow).length;
  const where = shadows === speaking.length ? '' : ` on ${shadows} of ${counted(speaking.length, 'replica')}`;
  const hashes = new Set(speaking.flatMap((replica) => replica.policyHash ?? []));
  const missing = Math.max(sharing, replicas.length) - speaking.length;
  const silent = replicas.filter((replica) => replica.isSilent).map((replica) => replica.name);
  const causes = [
    silent.length > 0 ? `Silent: ${silent.join(', ')}. Such a replica has died, or its store is full or out of reach.` : null,
    missing > silent.length ? 'A replica publishes no summary while it starts, if its store is full, or under --no-summaries.' : null,
  ];
  const why = error ? [`The others’ summaries cannot be read: ${error}.`] : causes;
  return [
    shadows > 0 && alarm('warn', `Enforcement is off${where}.`, 'Under --shadow, calls are counted and none is denied.'),
    hashes.size > 1 && alarm('warn', `The replicas have ${hashes.size} different policies.`),
    missing > 0 && alarm('warn', `The rates leave out ${counted(missing, 'replica')}.`, ...why),
  ];
}

/** @param {Replica} replica */
function troublesOf({ isSilent, ageSeconds, troubles }) {
  return isSilent ? [`no news for ${span(ageSeconds)}`] : troubles;
}

/** @param {Status} status */
function showReplicas({ fleet, policy }) {
  /** @type {import('./card.js').Card<Replica>} */
  const card = {
    id: 'replicas',
    title: 'Replicas',
    remark: fleet.sharing > 1 ? `${number(fleet.sharing)} are in touch with the store` : undefined,
    key: (replica) => [replica.id],
    columns: [
      ['Replica', '', (replica) => [code(replica.name), replica.id === fleet.ownId && make('span', 'tag faint', 'this one')]],
      ['Health', '', health],
      ['Policy', '', (replica) => make('code', replica.policyHash === policy.hash ? '' : 'warn', replica.policyHash ?? 'none')],
      ['Version', 'figure', (replica) => replica.version],
      ['Decisions/s', 'figure', (replica) => (replica.isSilent ? 'unknown' : rate(replica.rate))],
    ],
  };
  showCard(card, { total: fleet.replicas.length, rows: fleet.replicas });
}

/** @param {Replica} replica */
function health(replica) {
  const troubles = troublesOf(replica).join('; ');
  return [make('span', troubles ? 'bad' : 'good', troubles || 'healthy'), replica.shadow && make('span', 'tag warn', '--shadow')];
}
