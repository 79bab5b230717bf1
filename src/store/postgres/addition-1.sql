-- What release 0.2 does not know, and can live with. Once released it is never edited.

CREATE TABLE schema_additions (number bigint PRIMARY KEY);

-- Reservations, request ids and resets: see store/records.rs.
CREATE TABLE records (key bytea PRIMARY KEY, value bytea NOT NULL, expires bigint NOT NULL)
WITH (fillfactor = 70);
CREATE INDEX records_by_expiry ON records (expires);

-- Each replica's latest transaction: see commits.rs.
CREATE TABLE commits (
    replica bigint PRIMARY KEY,
    number bigint NOT NULL,
    given_up bigint NOT NULL,
    at bigint NOT NULL
) WITH (fillfactor = 10);

-- `budget` and `window_end` name a row of `budgets` or `ended_windows`. Only an adjustment has a `reason`.
-- `listed_at` is later than `at` for a call that was admitted while the database was away.
CREATE TABLE charge_rows (
    at bigint NOT NULL,
    id bigint NOT NULL,
    budget bytea NOT NULL,
    window_end bigint NOT NULL,
    domain text NOT NULL,
    name text NOT NULL,
    owner text NOT NULL,
    entries json NOT NULL,
    request_id text,
    amounts json NOT NULL,
    cost bigint NOT NULL,
    state text NOT NULL,
    held_until bigint NOT NULL,
    reason text,
    listed_at bigint NOT NULL,
    PRIMARY KEY (at, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02);

-- The least power of two that is more than a span.
CREATE FUNCTION span_class(span bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS
'SELECT 1::bigint << (65 - position(B''1'' IN least(greatest(span, 1), 1::bigint << 61)::bit(64)))';

-- A listing reads each group of rows in order of time, and merges them: see groups.rs.
CREATE INDEX charge_rows_by_domain ON charge_rows (
    hashtextextended(domain, 0),
    hashtextextended(name, 0),
    (CASE state WHEN 'settled' THEN 0 WHEN 'void' THEN 1 ELSE span_class(held_until - at) END),
    (at + 0),
    id
);
CREATE INDEX charge_rows_by_owner ON charge_rows (
    hashtextextended(owner, hashtextextended(domain, 0)),
    hashtextextended(name, 0),
    (CASE state WHEN 'settled' THEN 0 WHEN 'void' THEN 1 ELSE span_class(held_until - at) END),
    (at + 0),
    id
);
CREATE INDEX charge_rows_reserved ON charge_rows (budget, window_end) WHERE state = 'reserved';

-- The last reset of a window.
CREATE TABLE resets (budget bytea, window_end bigint, at bigint NOT NULL, PRIMARY KEY (budget, window_end));
CREATE INDEX resets_by_time ON resets (at);

-- The estimates that are part of their windows' `used`.
CREATE VIEW estimate_rows AS
SELECT budget, window_end, cost FROM charge_rows AS charge
WHERE state = 'reserved' AND listed_at > coalesce(
    (SELECT at FROM resets WHERE budget = charge.budget AND window_end = charge.window_end), 0
);

CREATE VIEW charges AS
SELECT domain, name, owner, to_timestamp(at / 1e6) AS at, entries, request_id, amounts, cost,
    CASE WHEN state = 'reserved' AND to_timestamp(held_until / 1e6) <= statement_timestamp()
        THEN 'expired' ELSE state END AS state,
    to_timestamp(window_end / 1e6) AS window_end, reason
FROM charge_rows;

-- This waits for those who are reading the view, so it comes before any lock that holds up a decision.
CREATE OR REPLACE VIEW usage AS
SELECT domain, name, owner,
    to_timestamp(starts / 1e6) AS window_start, to_timestamp(ends / 1e6) AS window_end,
    used, allowance AS "limit",
    (SELECT least(coalesce(sum(cost), 0), used)::bigint FROM estimate_rows
     WHERE budget = key AND window_end = ends) AS reserved
FROM (
    SELECT key, domain, name, owner, starts, ends, used, allowance FROM budgets WHERE label <> 0
    UNION ALL
    SELECT key, domain, name, owner, starts, ends, used, allowance FROM ended_windows
) AS windows
WHERE used > 0;

-- A table that is published for replication can be updated only if it has a key.
ALTER TABLE schema_version ADD PRIMARY KEY (version);
ALTER TABLE override_log ADD PRIMARY KEY (epoch);
