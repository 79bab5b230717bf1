// The replicas: their list, their alarms, and what the other cards lack when some are missing.

import { showCard } from './card.js';
import { alarm, code, make, note } from './dom.js';
import { counted, number, rate, span } from './format.js';

/** @typedef {Status['fleet']} Fleet */

const MAX_NAMES = 5;
const OLD_READING_SECONDS = 15;

/** @param {Fleet} fleet */
const speaking = ({ replicas }) => replicas.filter((replica) => !replica.isSilent);

/**
 * Counts the replicas that may be deciding calls, and that the figures leave out.
 * @param {Fleet} fleet
 */
const missing = (fleet) => Math.max(fleet.sharing, fleet.replicas.filter((replica) => !replica.isLost).length) - speaking(fleet).length;

/** @param {Replica[]} replicas */
function names(replicas) {
  const shown = replicas.slice(0, MAX_NAMES).map((replica) => replica.name);
  return shown.join(', ') + (replicas.length > MAX_NAMES ? ` and ${number(replicas.length - MAX_NAMES)} more` : '');
}

/** @param {Fleet} fleet */
export function fleetGap(fleet) {
  if (fleet.error) return 'The other replicas’ figures cannot be read now, so they are old or missing.';
  return missing(fleet) > 0 && `This leaves out the latest calls of ${counted(missing(fleet), 'replica')}.`;
}

/** @param {Fleet} fleet */
export function callerGaps(fleet) {
  const blind = speaking(fleet).filter((replica) => !replica.tracksCallers);
  return [fleetGap(fleet), blind.length > 0 && `It leaves out ${names(blind)}, where --top-size is 0.`];
}

/**
 * Dates a replica's reading of a budget, unless it is recent.
 * @param {number} at
 * @param {number} now
 */
export const oldReading = (at, now) => (now - at) / 1e6 > OLD_READING_SECONDS && note(`read ${span((now - at) / 1e6)} ago`);

/** @param {Fleet} fleet */
export function fleetBadge(fleet) {
  const lost = fleet.replicas.filter((replica) => replica.isLost).length;
  const silent = fleet.replicas.length - speaking(fleet).length - lost;
  const unwell = speaking(fleet).filter((replica) => replica.troubles.length > 0).length;
  const parts = [counted(fleet.replicas.length - lost, 'replica'), unwell && `${unwell} unwell`, silent && `${silent} silent`, lost && `${lost} lost`];
  const level = unwell + silent > 0 ? 'bad' : lost + missing(fleet) > 0 || fleet.error ? 'warn' : 'good';
  return make('span', `badge ${level}`, parts.filter(Boolean).join(', '));
}

/** @param {Fleet} fleet */
export function fleetAlarms(fleet) {
  const shadows = speaking(fleet).filter((replica) => replica.shadow);
  const where = shadows.length === speaking(fleet).length ? '' : ` on ${names(shadows)}`;
  return [
    ...troubleAlarms(fleet),
    shadows.length > 0 && alarm('warn', `Enforcement is off${where}.`, 'Under --shadow, calls are counted and none is denied.'),
    policyAlarm(fleet),
    missingAlarm(fleet),
    lostAlarm(fleet),
  ];
}

/**
 * This replica's own troubles have fuller alarms, so only the others are named.
 * @param {Fleet} fleet
 */
function troubleAlarms(fleet) {
  const others = speaking(fleet).filter((replica) => replica.id !== fleet.ownId);
  const troubles = new Set(others.flatMap((replica) => replica.troubles));
  return [...troubles].slice(0, MAX_NAMES).map((trouble) => {
    const affected = others.filter((replica) => replica.troubles.includes(trouble));
    return alarm('bad', `${names(affected)} ${affected.length === 1 ? 'is' : 'are'} unwell.`, `${trouble[0].toUpperCase()}${trouble.slice(1)}`);
  });
}

/** @param {Fleet} fleet */
function policyAlarm(fleet) {
  const hashes = new Set(speaking(fleet).flatMap((replica) => replica.policyHash ?? []));
  const groups = [...hashes].map((hash) => speaking(fleet).filter((replica) => replica.policyHash === hash));
  const lines = groups.sort((a, b) => a.length - b.length).map((group) => `Policy ${group[0].policyHash} is on ${names(group)}.`);
  const why = 'Either a rollout is under way, a reload has failed, or they were given different files.';
  return hashes.size > 1 && alarm('warn', `The replicas have ${hashes.size} different policies.`, ...lines.slice(0, MAX_NAMES), why);
}

/** @param {Fleet} fleet */
function missingAlarm(fleet) {
  const silent = fleet.replicas.filter((replica) => replica.isSilent && !replica.isLost);
  const causes = [
    silent.length > 0 && `Silent: ${names(silent)}. Such a replica has died, or its store is full or out of reach.`,
    missing(fleet) > silent.length && 'A replica publishes no summary while it starts, if its store is full, or under --no-summaries.',
  ];
  const why = fleet.error ? [`The others’ summaries cannot be read: ${fleet.error}.`] : causes;
  return missing(fleet) > 0 && alarm('warn', `The rates leave out ${counted(missing(fleet), 'replica')}.`, ...why);
}

/**
 * Without the store no replica can be heard from, so silence then shows nothing.
 * @param {Fleet} fleet
 */
function lostAlarm(fleet) {
  const lost = fleet.replicas.filter((replica) => replica.isLost).sort((a, b) => a.ageSeconds - b.ageSeconds);
  const line = (/** @type {Replica} */ { name, ageSeconds }) => {
    const isBack = speaking(fleet).some((replica) => replica.name === name);
    return `${name} was last heard from ${span(ageSeconds)} ago${isBack ? ', and has started again' : ''}.`;
  };
  const why = 'Such a replica did not shut down cleanly: it was killed, has crashed, or cannot write to the store. It stays listed for an hour.';
  return lost.length > 0 && !fleet.error && alarm('warn', `${counted(lost.length, 'replica')} ${lost.length === 1 ? 'is' : 'are'} lost.`, ...lost.slice(0, MAX_NAMES).map(line), why);
}

/** @param {Status} status */
export function showReplicas({ fleet, policy, stores }) {
  /** @type {import('./card.js').Card<Replica>} */
  const card = {
    id: 'replicas',
    title: 'Replicas',
    remark: fleet.sharing > 1 && !fleet.error && !stores.some((store) => store.trouble) ? `${number(fleet.sharing)} are in touch with the store` : undefined,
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
function health({ isSilent, ageSeconds, troubles, shadow }) {
  const text = isSilent ? `no news for ${span(ageSeconds)}` : troubles.join('; ');
  return [make('span', text ? 'bad' : 'good', text || 'healthy'), shadow && make('span', 'tag warn', '--shadow')];
}
