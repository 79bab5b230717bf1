/** A client's settings. */

import { type ChannelCredentials, type ChannelOptions, credentials } from '@grpc/grpc-js';

import { LONGEST_TIMER_MS } from './waiting.js';

export interface Settings {
  /** The HOST:PORT of each replica's gRPC listener, or of a balancer. */
  readonly addresses: string | readonly string[];
  /** What a check answers when Penstock does not: "open" allows, and "closed" denies. */
  readonly whenAway: 'open' | 'closed';
  /** The deadline of each attempt. The default is 500. */
  readonly timeoutMs?: number;
  /** How long a settle is repeated before it is given up. The default is 30,000. */
  readonly settleTimeoutMs?: number;
  /** Without it, calls travel in plain text. */
  readonly tls?: Tls;
  /** One from the server's callers file. */
  readonly token?: string;
  /** The default is 100 retries, plus 10 a second, plus one for every five calls. */
  readonly retryBudget?: RetryBudget;
  /** The default is `console`. Whatever it throws is ignored. */
  readonly logger?: Logger;
}

/** The contents of PEM files. Without `ca`, Node's own roots are trusted. */
export interface Tls {
  readonly ca?: string | Uint8Array;
  readonly cert?: string | Uint8Array;
  readonly key?: string | Uint8Array;
  /** The name that the server's certificate must carry, if it is not the address's host. */
  readonly serverName?: string;
}

/** In any span, a client makes at most `burst + perSecond * seconds + perCall * calls` retries. */
export interface RetryBudget {
  readonly burst: number;
  readonly perSecond: number;
  readonly perCall: number;
}

export type Logger = Record<'info' | 'warn' | 'error', (text: string) => void>;

/** @internal */
export type Complete = ReturnType<typeof complete>;

/** @internal Checks the settings, and fills in the defaults. */
export function complete(given: Settings) {
  const { whenAway, timeoutMs = 500, settleTimeoutMs = 30_000, tls } = given;
  const { retryBudget = { burst: 100, perSecond: 10, perCall: 0.2 } } = given;
  const [addresses, token] = [[given.addresses].flat(), given.token?.trim()];
  if (addresses.length === 0 || !addresses.every((address) => /^[^/,\s]+:\d{1,5}$/.test(address))) {
    throw new TypeError(`a client needs addresses as HOST:PORT, not ${JSON.stringify(addresses)}`);
  }
  if (whenAway !== 'open' && whenAway !== 'closed') throw new TypeError('whenAway must be "open" or "closed"');
  if (![timeoutMs, settleTimeoutMs].every((span) => Number.isFinite(span) && span >= 1 && span <= LONGEST_TIMER_MS)) {
    throw new TypeError(`a timeout must be from 1 to ${LONGEST_TIMER_MS} milliseconds`);
  }
  if (token && /[^ -~]/.test(token)) throw new TypeError('a token must be one line of ASCII text');
  const logger = neverThrowing(given.logger ?? console);
  const channel = { credentials: credentialsOf(tls), options: optionsOf(tls) };
  return { addresses, isOpen: whenAway === 'open', timeoutMs, settleTimeoutMs, token, retryBudget, logger, channel };
}

/** A failure to log must not keep a reservation from being settled. */
function neverThrowing(logger: Logger): Logger {
  const at = (level: keyof Logger) => (text: string) => {
    // This catches both an exception and the rejection of an async logger.
    new Promise((resolve) => resolve(logger[level](text))).catch(() => {});
  };
  return { info: at('info'), warn: at('warn'), error: at('error') };
}

function credentialsOf(tls: Tls | undefined): ChannelCredentials {
  if (!tls) return credentials.createInsecure();
  const [ca, key, cert] = [tls.ca, tls.key, tls.cert].map((pem) => (pem === undefined ? null : Buffer.from(pem)));
  return credentials.createSsl(ca, key, cert);
}

function optionsOf(tls: Tls | undefined): ChannelOptions {
  return {
    // A service config could make gRPC send a check twice.
    'grpc.service_config_disable_resolution': 1,
    'grpc.enable_retries': 0,
    // Left alone, gRPC would stay away from a replica that is back for up to two minutes.
    'grpc.initial_reconnect_backoff_ms': 100,
    'grpc.max_reconnect_backoff_ms': 1000,
    // Or a connection to a host that has vanished would be kept for many minutes.
    'grpc.keepalive_time_ms': 10_000,
    'grpc.keepalive_timeout_ms': 2000,
    ...(tls?.serverName && { 'grpc.ssl_target_name_override': tls.serverName }),
  };
}
