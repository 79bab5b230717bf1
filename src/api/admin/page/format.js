// Numbers and times, as people read them.

/** @param {number} count */
export const number = (count) => count.toLocaleString('en');

/** @param {number} perSecond */
export const rate = (perSecond) => perSecond.toLocaleString('en', { maximumFractionDigits: perSecond < 10 ? 1 : 0 });

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? '' : 's'}`;

/** @type {[string, number][]} */
const UNITS = [['d', 86400], ['h', 3600], ['min', 60], ['s', 1]];

/**
 * Formats a duration in at most two units. It rounds up, so whoever waits this long is never early.
 * @param {number} seconds
 */
export function span(seconds) {
  const largest = UNITS.findIndex(([, size]) => seconds >= size);
  const step = largest < 0 ? 1 : (UNITS[largest + 1]?.[1] ?? 1);
  let left = Math.ceil(seconds / step) * step;
  const parts = UNITS.flatMap(([name, size]) => {
    const count = Math.floor(left / size);
    left -= count * size;
    return count > 0 ? [`${number(count)}\u00a0${name}`] : [];
  });
  return parts.join(' ') || '0\u00a0s';
}

/**
 * Formats a time in the browser's zone, with the date unless it is today.
 * @param {number} milliseconds since the epoch
 */
export function dateTime(milliseconds) {
  const date = new Date(Math.ceil(milliseconds / 1000) * 1000);
  const time = date.toLocaleTimeString('en-GB', { timeZoneName: 'short' });
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? time : `${date.toLocaleDateString('en-GB', { dateStyle: 'medium' })}, ${time}`;
}

/**
 * Adds thousands separators to the numbers in a limit's description.
 * @param {string} words
 */
export const separated = (words) =>
  words.replace(/(?<=^| )\d{4,}(?=[ ,;]|$)/g, (digits) => BigInt(digits).toLocaleString('en'));
