// The types of the admin API's responses, for the type checker. This file is not served.

type Child = Node | string | null | undefined | false;
type Listed<Row> = { total: number; rows: Row[] };
type FailureAnswer = 'open' | 'closed' | 'local' | 'error';

interface Status {
  /** In microseconds since the epoch, like the other timestamps. */
  now: number;
  policy: { ageSeconds: number | null; hash: string | null; reloadError: string | null; callersError: string | null; rules: number };
  stores: Store[];
  fleet: { ownId: string; replicas: Replica[]; sharing: number; error: string | null };
  rules: Listed<Rule>;
  callers: Record<'denied' | 'waived' | 'busiest' | 'unmatched' | 'blocked' | 'tenants', Listed<Caller>>;
  overrides: Listed<Allowance>;
  grants: Listed<Allowance>;
  adaptive: Listed<AdaptiveLimit>;
  usageDomains: string[];
}

interface Store {
  name: string;
  kind: string;
  trouble: Trouble | null;
  secondsSinceLoss: number | null;
}

interface Trouble {
  state: 'down' | 'full';
  cause: string;
  remedy: string | null;
  seconds: number;
  limits: Partial<Record<FailureAnswer, number>>;
}

interface Replica {
  id: string;
  name: string;
  version: string;
  policyHash: string | null;
  troubles: string[];
  shadow: boolean;
  tracksCallers: boolean;
  rate: number;
  omitsRules: boolean;
  ageSeconds: number;
  isSilent: boolean;
}

interface Rule {
  domain: string;
  rule: string;
  namesakes: number;
  rates: Rates;
  /** This field and those below are missing if this replica's policy lacks the rule. */
  at?: string;
  quota?: boolean;
  limits?: Limit[];
}

interface Limit {
  name: string;
  words: string;
  shadow: boolean;
  store: string;
  onFailure: FailureAnswer;
}

interface Rates {
  now: Record<'allowed' | 'denied' | 'waived' | 'degradedAllowed' | 'degradedDenied', number>;
  calls: number[];
  refused: number[];
}

interface Caller {
  domain: string;
  descriptor: string;
  calls: number;
  denied: number;
  standing?: { at: number; blockedUntil: number; share: number | null };
}

interface Allowance {
  id: string;
  domain: string;
  descriptor: string;
  name: string;
  owner: boolean;
  figure: number;
  burst: number | null;
  policyLimit: number | null;
  secondsLeft: number | null;
}

interface AdaptiveLimit {
  domain: string;
  rule: string;
  name: string;
  owner: string;
  limit: number;
  used: number;
  ceiling: number;
  askedAt: number;
}

interface Usage {
  name: string;
  owner: string;
  end: string;
  used: number;
  limit: number;
  reserved: number; creditUsed: number; credit: number;
}

interface Explanation {
  allowed: boolean | null;
  retryAfter: string | null;
  deniedBy: string | null;
  waived: boolean;
  descriptors: Explained[];
}

interface Explained {
  descriptor: string;
  levels: { entry: string; rule: string; at: string }[];
  rule: string | null;
  reason: string | null;
  limits: ExplainedLimit[];
  advice?: string[];
  inexact?: string;
}

interface ExplainedLimit {
  name: string;
  words: string;
  overridden: boolean;
  overriddenForOwner?: boolean;
  cost: number;
  shadow: boolean;
  granted?: number;
  state: BudgetState | null;
  storeError: string | null;
  redisKey: string | null;
}

interface BudgetState {
  limit: number;
  used: number;
  remaining: number;
  resetSeconds: number;
  allowed: boolean;
  retryAfter: string | null;
  blockedSeconds?: number;
  ceiling?: number;
  share?: number;
  proratedFrom?: number;
  overShare?: boolean;
}
