// Reads a descriptor as the lists show it, and as the command line takes it.

import { visible } from './dom.js';

/**
 * `\,`, `\=` and `\\` stand for those characters, and `\xNN` for a byte.
 * @param {string} text
 */
const unescape = (text) => text.replace(/\\([,=\\])|(?:\\x[\da-fA-F]{2})+/g, (bytes, sign) => sign ?? decode(bytes));

/**
 * Reads a domain or a key. Typed spaces around it are dropped, and `\x20` stands for one that is part of it.
 * @param {string} text
 */
export const readName = (text) => unescape(text.replace(/^ +| +$/g, ''));

/** @param {string} name */
export const writeName = (name) => onOneLine(name.replace(/[,=\\]/g, '\\$&')).replace(/^ | $/g, '\\x20');

/** @param {string} text */
export const onOneLine = (text) => visible(text).replaceAll('\n', '\\x0a');

/**
 * A space is part of its value.
 * @param {string} text
 */
export function readEntries(text) {
  return (text.match(/(?:\\.|[^,])+/gs) ?? ['']).map((entry) => {
    const [, key = '', value] = entry.match(/^((?:\\.|[^=])+)=(.*)$/s) ?? [];
    if (readName(key)) return { key: readName(key), value: unescape(value) };
    if (entry.startsWith('…')) throw new Error('This caller cannot be looked up: only its first entries were kept.');
    throw new Error(`“${entry}” is not key=value. Write a comma in a value as \\, and each descriptor on its own line.`);
  });
}

/** @param {string} bytes as in `\xc2\x9b` */
function decode(bytes) {
  return new TextDecoder().decode(Uint8Array.from(bytes.split('\\x').slice(1), (digits) => Number.parseInt(digits, 16)));
}

/** @param {string} text */
export function readAmounts(text) {
  const pairs = text.trim() ? readEntries(text) : [];
  return Object.fromEntries(pairs.map(({ key, value }) => [key, value.trim()]));
}

/** @param {Record<string, number>} amounts */
export const writeAmounts = (amounts) => Object.entries(amounts).map(([name, amount]) => `${writeName(name)}=${amount}`).join(',');
