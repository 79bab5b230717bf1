// Asks the admin listener. A failure is an error whose message says what is wrong.

const PATIENCE_MS = 4000;

/**
 * @param {string} path
 * @param {{ body?: object, patienceMs?: number }} [options]
 */
export async function ask(path, { body, patienceMs = PATIENCE_MS } = {}) {
  // Not relative to the document's own address, which `fetch` refuses if it holds a login.
  const url = new URL(path, location.origin + location.pathname);
  const sent = fetch(url, {
    method: body ? 'POST' : 'GET',
    body: body && JSON.stringify(body),
    headers: { 'x-requested-with': 'fetch' },
    cache: 'no-store',
    signal: AbortSignal.timeout(patienceMs),
  });
  const reply = await sent.catch(() => null);
  if (!reply) throw new Error('This replica does not answer.');
  if (reply.status === 401) throw new Error('The token is no longer accepted: reload the page to sign in.');
  const answer = await reply.json().catch(() => null);
  if (reply.ok && answer) return answer;
  throw new Error(`The answer was ${reply.status}: ${answer?.detail ?? 'it cannot be read'}.`);
}

/** @param {unknown} error */
export const causeOf = (error) => (error instanceof Error ? error.message : String(error));
