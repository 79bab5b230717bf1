// Calls the admin API. A failure throws an error whose message can be shown to the user.

const TIMEOUT_MS = 4000;

/**
 * @param {string} path
 * @param {{ body?: object, timeoutMs?: number }} [options]
 */
export async function ask(path, { body, timeoutMs = TIMEOUT_MS } = {}) {
  // Drops any login from the document's address, since `fetch` refuses a URL that has one.
  const url = new URL(path, location.origin + location.pathname);
  const sent = fetch(url, {
    method: body ? 'POST' : 'GET',
    body: body && JSON.stringify(body),
    headers: { 'x-requested-with': 'fetch' },
    cache: 'no-store',
    signal: AbortSignal.timeout(timeoutMs),
  });
  const reply = await sent.catch(() => null);
  if (!reply) throw new Error('This replica does not answer.');
  if (reply.status === 401) throw new Error('The token is no longer accepted: reload the page to sign in.');
  const answer = await reply.json().catch(() => null);
  if (reply.ok && answer) return answer;
  if (reply.status === 400 && answer?.detail) throw new Error(`This cannot be looked up: ${answer.detail}.`);
  throw new Error(`The answer was ${reply.status}: ${answer?.detail ?? 'it cannot be read'}.`);
}

/** @param {unknown} error */
export const causeOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * Posts `body` now and every `intervalMs`, until `signal` aborts.
 * @template Answer
 * @param {string} path
 * @param {{ body: object, intervalMs: number, signal: AbortSignal }} options
 * @param {(answer: Answer) => void} onAnswer
 * @param {(cause: string) => void} onFailure
 */
export async function follow(path, { body, intervalMs, signal }, onAnswer, onFailure) {
  while (!signal.aborted) {
    await ask(path, { body })
      .then((answer) => signal.aborted || onAnswer(answer))
      .catch((error) => signal.aborted || onFailure(causeOf(error)));
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}
