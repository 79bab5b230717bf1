// The types of the admin API's responses, for the type checker. This file is not served.

type Child = Node | string | null | undefined | false;
type Listed<Row> = { total: number; rows: Row[] };
type FailureAnswer = 'open' | 'closed' | 'local' | 'error';
type CallerList = 'denied' | 'waived' | 'busiest' | 'unmatched' | 'blocked' | 'tenants';

/** What a click on a row explains. An owner comes with the name of its `limit`. */
type Call = { domain: string; descriptor: string; limit?: string; lastDenial?: LastDenial };

interface Status {
  /** In microseconds since the epoch, like the other timestamps. */
  now: number;
  policy: { ageSeconds: number | null; hash: string | null; reloadError: string | null; callersError: string | null; rules: number };
  stores: Store[];
  fleet: { ownId: string; replicas: Replica[]; sharing: number; error: string | null };
  rules: Listed<Rule>;
  callers: Record<CallerList, Listed<Caller>> & {
    limits: Listed<TopLimit>;
    nearQuota: Listed<NearQuota>;
    omitsBlocked: boolean;
    omitsNearQuota: boolean;
  };
  /** The words of the search, by how a list shows them if it cannot hold them. */
  realValues: Record<string, string>;
  hasAllDomains: boolean;
  unreadOverrides: string[];
  overrides: Listed<Allowance>;
  grants: Listed<Allowance>;
  adaptive: Listed<AdaptiveLimit>;
  hasWatchedQuotas: boolean;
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
  isLost: boolean;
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
  lastDenial?: LastDenial;
}

interface LastDenial {
  at: number;
  name: string;
  reason: string;
  cost: number;
  amounts?: Record<string, number>;
  charge: number;
  remaining: number | null;
  retryAfter: number | null;
  hasOwnLimit?: boolean;
}

interface TopLimit {
  domain: string;
  name: string;
  denied: number;
  degradedDenied: number;
  waived: number;
}

interface NearQuota {
  domain: string;
  name: string;
  budget: string;
  descriptor: string;
  used: number;
  limit: number;
  fullAt: number;
  readAt: number;
  mayHaveOtherLimit?: boolean;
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
  reserved: number;
  creditUsed: number;
  credit: number;
}

interface Customer {
  customer: string;
  budgets: CustomerBudget[];
  incomplete: { name: string; needs: string[] }[];
  isCut: boolean;
  overrides: Listed<Allowance>;
  grants: Listed<Allowance>;
}

interface CustomerBudget {
  owner: string;
  limit: ExplainedLimit;
  dependsOnCall: boolean;
  ledger: { latestLimit: number | null; credits: Credit[]; charges: Charge[] } | null;
  ledgerError: string | null;
}

interface Credit {
  at: string;
  name: string;
  id: string;
  amount: number;
  left: number;
  expires: string | null;
}

interface Charge {
  at: string;
  name: string;
  entries: { key: string; value: string }[];
  requestId: string | null;
  amounts: Record<string, number>;
  cost: number;
  state: string;
  reason: string | null;
}

interface Explanation {
  allowed: boolean | null;
  retryAfter: string | null;
  deniedBy: string | null;
  waived: boolean;
  wasDenied?: boolean;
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
  noPrice?: boolean;
}

interface BudgetState {
  limit: number;
  used: number;
  remaining: number;
  credit: number;
  resetSeconds: number;
  allowed: boolean;
  retryAfter: string | null;
  blockedSeconds?: number;
  ceiling?: number;
  share?: number;
  proratedFrom?: number;
  overShare?: boolean;
  paused?: boolean;
}
