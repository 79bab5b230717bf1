-- What release 0.2 does not know, and can live with. Once released it is never edited.

CREATE TABLE schema_additions (number bigint PRIMARY KEY);

-- A table that is published for replication can be updated only if it has a key.
ALTER TABLE schema_version ADD PRIMARY KEY (version);
ALTER TABLE override_log ADD PRIMARY KEY (epoch);

-- Reservations, request ids and resets: see store/records.rs.
CREATE TABLE records (key bytea PRIMARY KEY, value bytea NOT NULL, expires bigint NOT NULL);
CREATE INDEX records_by_expiry ON records (expires);

-- Each replica's latest transaction: see commits.rs.
CREATE TABLE commits (
    replica bigint PRIMARY KEY,
    number bigint NOT NULL,
    given_up bigint NOT NULL,
    at bigint NOT NULL
) WITH (fillfactor = 10);

-- `budget` and `window_end` name a row of `budgets` or `ended_windows`. Only an adjustment has a `reason`.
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
    PRIMARY KEY (at, id)
);
