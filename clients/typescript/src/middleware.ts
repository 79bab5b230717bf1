/** Express-style middleware that puts HTTP requests under Penstock's limits. */

import type { IncomingMessage, ServerResponse } from 'node:http';

import type { Call } from './call.js';
import type { Client } from './client.js';
import type { Decision } from './decision.js';
import { Usage } from './usage.js';

const usages = new WeakMap<IncomingMessage, Usage>();
/** The decisions that share each usage. */
const sharers = new WeakMap<Usage, Decision[]>();
/** The requests that an inner middleware has been asked about, and has not admitted. */
const heldBack = new WeakSet<IncomingMessage>();
/** What waits for each connection to close. One listener serves all of a connection's requests. */
const waiting = new WeakMap<object, Set<() => void>>();

/** The usage to fill in for a request that `limit` has admitted. For any other it is one that is never sent. */
export function usageOf(request: IncomingMessage): Usage {
  return usages.get(request) ?? new Usage();
}

/**
 * Answers a denied request with 429 and the server's headers and body, or with 503 if Penstock is away and
 * `whenAway` is "closed". `describe` gives a request's call, or nothing to leave it unlimited. A reservation lasts
 * until the response has ended or its connection has closed. With `reserve`, each check has a request id.
 */
export function limit<Request extends IncomingMessage>(
  client: Client,
  describe: (request: Request) => Call | undefined | null | Promise<Call | undefined | null>,
  { reserve = false } = {},
): (request: Request, response: ServerResponse, next: (error?: unknown) => void) => void {
  /** Resolves to whether the request goes on. */
  async function admit(request: Request, response: ServerResponse, signal: AbortSignal): Promise<boolean> {
    const call = await describe(request);
    if (!call) return true;
    if (usages.has(request)) heldBack.add(request);
    const decision = await client.decide(call, { signal, needsId: reserve, renews: true, forHttp: true });
    if (signal.aborted) {
      decision.giveBack();
      return false;
    }
    if (decision.allowed) hold(decision, request, response, signal);
    if (!response.headersSent) {
      for (const [name, value] of Object.entries(decision.answer?.headers ?? {})) response.setHeader(name, value);
    }
    if (!decision.allowed) refuse(decision, response);
    return decision.allowed;
  }

  return (request, response, next) => {
    // Its `close` has passed, so nothing would ever free a slot.
    if (response.closed || request.socket.destroyed) return;
    const ended = endOf(request, response);
    admit(request, response, ended).then(
      (goesOn) => goesOn && next(),
      // Express takes some values, such as undefined, to mean that the request goes on.
      (error: unknown) => ended.aborted || next(error instanceof Error ? error : new Error('the request cannot be checked', { cause: error })),
    );
  };
}

/** A pipelined request's response has no `close` of its own if the connection ends while it is queued. */
function endOf({ socket }: IncomingMessage, response: ServerResponse): AbortSignal {
  const ended = new AbortController();
  const all = waiting.get(socket) ?? new Set();
  if (!waiting.has(socket)) socket.once('close', () => all.forEach((own) => own()));
  const end = () => {
    all.delete(end);
    ended.abort(null);
  };
  waiting.set(socket, all.add(end));
  response.once('close', end);
  return ended.signal;
}

function hold(decision: Decision, request: IncomingMessage, response: ServerResponse, ended: AbortSignal): void {
  // Several of these middlewares on one request share one usage.
  const usage = usages.get(request) ?? new Usage();
  const decisions = [...(sharers.get(usage) ?? []), decision];
  usages.set(request, usage);
  sharers.set(usage, decisions);
  heldBack.delete(request);
  const settle = () => {
    if (heldBack.has(request)) {
      // The response is an inner middleware's refusal, which says nothing of the service.
      if (usage.cost === undefined && Object.keys(usage.amounts ?? {}).length === 0) return decision.giveBack();
    } else if (usage.status === undefined && response.headersSent) {
      usage.recordResponse(response.statusCode, response.getHeaders());
    }
    // A decision with no reservation warns of any usage, unless another one charges it.
    if (decision.mayBeOpen || !sharers.get(usage)?.some((other) => other.mayBeOpen)) Object.assign(decision.usage, usage);
    void decision.close();
  };
  // The application's own listeners come first, since they may give the usage of a stream that was cut off.
  ended.addEventListener('abort', () => setImmediate(settle));
}

function refuse({ away, answer }: Decision, response: ServerResponse): void {
  // Its status has been sent, so only a broken connection can tell the client.
  if (response.headersSent) return void response.destroy();
  response.statusCode = away ? 503 : 429;
  if (answer?.denialContentType) response.setHeader('content-type', answer.denialContentType);
  response.end(answer?.denialBody);
}
