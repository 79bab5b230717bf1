// Builds and updates elements. Everything shown goes in as text, never as markup.

/** @param {string} id */
export const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {string | Record<string, string>} attributes a string is the class
 * @param {Child[]} children
 */
export function make(tag, attributes, ...children) {
  const isSvg = ['svg', 'polygon'].includes(tag);
  const element = isSvg ? document.createElementNS('http://www.w3.org/2000/svg', tag) : document.createElement(tag);
  const all = typeof attributes === 'string' ? { class: attributes } : attributes;
  for (const [name, value] of Object.entries(all)) element.setAttribute(name, visible(value));
  element.append(...children.flatMap((child) => (typeof child === 'string' ? visible(child) : child) || []));
  return element;
}

/**
 * Writes `\xNN` for each byte of a character that is invisible or would reorder the text around it.
 * @param {string} text
 */
export function visible(text) {
  const escape = (/** @type {number} */ byte) => `\\x${byte.toString(16).padStart(2, '0')}`;
  return text.replace(/(?!\n)[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu, (hidden) => Array.from(new TextEncoder().encode(hidden), escape).join(''));
}

/** @param {string} text */
export const code = (text) => make('code', '', text);

/** @param {Child[]} children */
export const note = (...children) => make('div', 'faint', ...children);

/**
 * Makes the line that answers a look-up.
 * @param {string} level
 * @param {string} text
 */
export const verdict = (level, text) => make('p', `verdict ${level}`, text);

/**
 * @param {string} level
 * @param {string} title
 * @param {(string | false | null)[]} lines
 */
export const alarm = (level, title, ...lines) =>
  make('div', `alarm ${level}`, make('b', '', title), ...lines.map((line) => line && make('p', '', line)));

/**
 * Makes `children` the element's content, changing only what differs. While text in the element is selected,
 * it is labelled as paused instead.
 * @param {Element} element
 * @param {Child[]} children
 */
export function update(element, ...children) {
  const selection = getSelection();
  const isPaused = Boolean(selection?.toString() && selection.containsNode(element, true));
  element.classList.toggle('paused', isPaused);
  if (!isPaused) patchChildren(element, make('div', '', ...children));
}

/** @param {Node} node */
const keyOf = (node) => (node instanceof Element ? node.getAttribute('data-key') : null);

/**
 * @param {Element} shown
 * @param {Element} wanted
 */
function patchChildren(shown, wanted) {
  const keyed = new Map([...shown.childNodes].map((node) => [keyOf(node), node]));
  const nodes = [...wanted.childNodes];
  if (shown.tagName === 'TBODY' && isHoveredOrFocused(shown)) {
    const places = new Map([...keyed.keys()].map((key, place) => [key, place]));
    const placeOf = (/** @type {Node} */ node) => places.get(keyOf(node)) ?? places.size;
    nodes.sort((a, b) => placeOf(a) - placeOf(b));
  }
  for (const [place, node] of nodes.entries()) {
    const there = shown.childNodes[place] ?? null;
    const existing = keyOf(node) ? keyed.get(keyOf(node)) : there;
    keyed.delete(keyOf(node));
    const isReused = existing?.nodeName === node.nodeName && keyOf(existing) === keyOf(node);
    const kept = existing && isReused ? patch(existing, node) : node;
    if (kept !== there) shown.insertBefore(kept, there);
  }
  while (shown.childNodes.length > nodes.length) shown.lastChild?.remove();
}

/**
 * Whether the pointer or focus is on these rows. They then keep their order, or a click could miss.
 * @param {Element} rows
 */
function isHoveredOrFocused(rows) {
  const isHovered = matchMedia('(hover: hover)').matches && rows.matches(':hover');
  return isHovered || rows.querySelector(':focus-visible') !== null;
}

/**
 * @param {Node} shown
 * @param {Node} wanted
 */
function patch(shown, wanted) {
  if (shown instanceof Element && wanted instanceof Element) {
    for (const name of new Set([...shown.getAttributeNames(), ...wanted.getAttributeNames()])) {
      const value = wanted.getAttribute(name);
      if (value === null) shown.removeAttribute(name);
      else if (value !== shown.getAttribute(name)) shown.setAttribute(name, value);
    }
    patchChildren(shown, wanted);
  } else if (shown.nodeValue !== wanted.nodeValue) {
    shown.nodeValue = wanted.nodeValue;
  }
  return shown;
}
