/** Express-style middleware that puts HTTP requests under Penstock's limits. */

import type { IncomingMessage, ServerResponse } from 'node:http';

import type { Call } from './call.js';
import type { Client } from './client.js';
import type { Decision } from './decision.js';
import { Usage } from './usage.js';

const usages = new WeakMap<IncomingMessage, Usage>();

/** The usage to fill in for a request that `limit` has admitted. For any other it is one that is never sent. */
export function usageOf(request: IncomingMessage): Usage {
  return usages.get(request) ?? new Usage();
}

/**
 * Answers a denied request with 429 and the server's headers and body, or with 503 if Penstock is away and the
 * client is closed. `describe` gives a request's call, or nothing to leave it unlimited. A reservation lasts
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
    const decision = await client.decide(call, { signal, needsId: reserve, renews: true, forHttp: true });
    if (signal.aborted) {
      decision.giveBack();
      return false;
    }
    for (const [name, value] of Object.entries(decision.answer?.headers ?? {})) response.setHeader(name, value);
    if (decision.allowed) hold(decision, request, response);
    else refuse(decision, response);
    return decision.allowed;
  }

  return (request, response, next) => {
    // Its `close` has passed, so nothing would ever free a slot.
    if (response.closed) return;
    const gone = new AbortController();
    const leave = () => gone.abort();
    response.once('close', leave);
    admit(request, response, gone.signal)
      .finally(() => response.off('close', leave))
      .then(
        (goesOn) => goesOn && next(),
        (error: unknown) => gone.signal.aborted || next(error),
      );
  };
}

function hold(decision: Decision, request: IncomingMessage, response: ServerResponse): void {
  // Several of these middlewares on one request share one usage.
  const usage = usages.get(request) ?? decision.usage;
  usages.set(request, usage);
  // The application's own listeners come first, since they may give the usage of a stream that was cut off.
  response.once('close', () =>
    setImmediate(() => {
      if (usage.status === undefined && response.headersSent) {
        usage.recordResponse(response.statusCode, response.getHeaders());
      }
      Object.assign(decision.usage, usage);
      void decision.close();
    }),
  );
}

function refuse({ away, answer }: Decision, response: ServerResponse): void {
  response.statusCode = away ? 503 : 429;
  if (answer?.denialContentType) response.setHeader('content-type', answer.denialContentType);
  response.end(answer?.denialBody);
}
