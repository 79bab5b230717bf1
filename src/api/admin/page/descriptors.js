// Reads a descriptor as the lists show it, and as the command line takes it.

/**
 * `\,`, `\=` and `\\` stand for those characters, and `\xNN` for a byte. A space is part of its value.
 * @param {string} text
 */
export function readEntries(text) {
  const unescape = (/** @type {string} */ part) => part.replace(/\\([,=\\])|(?:\\x[\da-fA-F]{2})+/g, (bytes, sign) => sign ?? decode(bytes));
  return (text.match(/(?:\\.|[^,])+/gs) ?? ['']).map((entry) => {
    const [, key, value] = entry.match(/^((?:\\.|[^=])+)=(.*)$/s) ?? [];
    if (key?.trim()) return { key: unescape(key).trim(), value: unescape(value) };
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
