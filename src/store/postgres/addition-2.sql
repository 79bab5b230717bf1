-- Credit, budget alerts and the limits under overrides, which release 0.2 can live with. Once released it is never edited.

-- This waits for those who are reading the view, so it comes before any lock that holds up a decision.
ALTER VIEW usage RESET (check_option);
-- Decisions queue behind the next locks, so give up soon. The replica then tries again.
SET LOCAL lock_timeout = '100ms';

-- See features/credit/algorithm.rs for `credit`, draws.rs for `draws`, and features/notify/algorithm.rs for `alerts`.
-- The last two start with the end of their window.
ALTER TABLE budgets ADD credit bigint[], ADD draws bigint[], ADD alerts bigint[];
-- While an override sets `allowance`: its key, and what `allowance` goes back to when it has gone.
ALTER TABLE budgets ADD override bytea, ADD policy_allowance bigint;
-- The part of both that grants have added, if it has been noted.
ALTER TABLE budgets ADD granted bigint;
ALTER TABLE ended_windows ADD draws bigint[], ADD alerts bigint[];

CREATE FUNCTION credit_left(credit bigint[], at bigint) RETURNS bigint LANGUAGE sql IMMUTABLE STRICT AS
'SELECT coalesce(sum(credit[i + 2]), 0)::bigint FROM generate_series(2, cardinality(credit), 4) AS i
 WHERE credit[i + 1] > at AND credit[i + 3] = 0';

CREATE FUNCTION credit_used(draws bigint[], ends bigint) RETURNS bigint LANGUAGE sql IMMUTABLE STRICT AS
'SELECT coalesce(sum(draws[i + 2]), 0)::bigint FROM generate_series(2, cardinality(draws), 6) AS i
 WHERE draws[1] = ends AND draws[i] > 0';

-- `key` is a digest of `budget` and `id`. `expired` is the part of a balance that has left its budget's row.
CREATE TABLE credit_grants (
    key bytea PRIMARY KEY,
    budget bytea NOT NULL,
    number bigint NOT NULL,
    at bigint NOT NULL,
    amount bigint NOT NULL,
    expires bigint NOT NULL,
    expired bigint NOT NULL DEFAULT 0,
    taken_back_at bigint,
    id text NOT NULL,
    domain text NOT NULL,
    name text NOT NULL,
    owner text NOT NULL
);
CREATE INDEX credit_grants_by_budget ON credit_grants (budget, number);
CREATE INDEX credit_grants_by_time ON credit_grants (at, key);
CREATE INDEX credit_grants_by_owner ON credit_grants (hashtextextended(owner, 0), at, key);

CREATE VIEW credit_rows AS
SELECT grants.*, expired + coalesce((
    SELECT credit[i + 2] FROM budgets, generate_series(2, cardinality(credit), 4) AS i
    WHERE budgets.key = grants.budget AND credit[i] = grants.number
), 0) AS unspent
FROM credit_grants AS grants;

-- The events that the webhook has not accepted yet, each with the usage row of its time.
CREATE TABLE events (
    id text PRIMARY KEY,
    at bigint NOT NULL,
    -- In hundredths of a percent. Null for `budget.exhausted`.
    share bigint,
    key bytea NOT NULL,
    domain text NOT NULL,
    name text NOT NULL,
    owner text NOT NULL,
    starts bigint NOT NULL,
    ends bigint NOT NULL,
    used bigint NOT NULL,
    allowance bigint NOT NULL,
    reserved bigint NOT NULL,
    credit_used bigint,
    credit bigint,
    attempts bigint NOT NULL DEFAULT 0,
    next_at bigint NOT NULL DEFAULT 0
);
CREATE INDEX events_by_time ON events (at);
CREATE INDEX events_by_turn ON events (attempts, next_at, at);

CREATE OR REPLACE VIEW usage AS
SELECT domain, name, owner,
    to_timestamp(starts / 1e6) AS window_start, to_timestamp(ends / 1e6) AS window_end,
    used, allowance AS "limit",
    (SELECT least(coalesce(sum(cost), 0), used)::bigint FROM estimate_rows
     WHERE budget = key AND window_end = ends) AS reserved,
    coalesce(credit_used(draws, ends), 0) AS credit_used,
    coalesce((SELECT credit_left(credit, (extract(epoch FROM statement_timestamp()) * 1e6)::bigint)
              FROM budgets WHERE key = windows.key), 0) AS credit
FROM (
    SELECT key, domain, name, owner, starts, ends, used, allowance, draws FROM budgets WHERE label <> 0
    UNION ALL
    SELECT key, domain, name, owner, starts, ends, used, allowance, draws FROM ended_windows
) AS windows
WHERE used > 0;
