-- Version 1. It is never edited: a change is a further file. Moments are microseconds since the epoch.

CREATE TABLE schema_version (version bigint NOT NULL);
INSERT INTO schema_version VALUES (0);

-- The room left in each page lets a charge update a row without touching an index.
CREATE TABLE budgets (
    key bytea PRIMARY KEY,
    state bytea NOT NULL,
    expires bigint NOT NULL,
    -- The rest is for the usage view. `label` is a digest of the three texts, or 0 if there are none.
    starts bigint NOT NULL,
    ends bigint NOT NULL,
    used bigint NOT NULL,
    allowance bigint NOT NULL,
    label bigint NOT NULL,
    domain text,
    name text,
    owner text
) WITH (fillfactor = 70);
CREATE INDEX budgets_unlabelled ON budgets (expires) WHERE label = 0;
CREATE INDEX budgets_labelled ON budgets (expires) WHERE label <> 0;

-- A window moves here when the first call after its end comes.
CREATE TABLE ended_windows (
    key bytea NOT NULL,
    starts bigint NOT NULL,
    ends bigint NOT NULL,
    used bigint NOT NULL,
    allowance bigint NOT NULL,
    domain text NOT NULL,
    name text NOT NULL,
    owner text NOT NULL,
    PRIMARY KEY (key, ends)
);
CREATE INDEX ended_windows_by_end ON ended_windows (ends);

CREATE VIEW usage AS
SELECT domain, name, owner,
    to_timestamp(starts / 1e6) AS window_start, to_timestamp(ends / 1e6) AS window_end,
    used, allowance AS "limit"
FROM (
    SELECT domain, name, owner, starts, ends, used, allowance FROM budgets WHERE label <> 0
    UNION ALL
    SELECT domain, name, owner, starts, ends, used, allowance FROM ended_windows
) AS windows
WHERE used > 0;

CREATE TABLE reservations (
    key bytea PRIMARY KEY,
    since bigint NOT NULL,
    ends bigint NOT NULL,
    contents bytea NOT NULL
);
CREATE INDEX reservations_by_end ON reservations (ends);

-- One row. `version` counts the changes, and `epoch` tells these tables from any that were lost.
CREATE TABLE override_log (epoch bigint NOT NULL, version bigint NOT NULL, count bigint NOT NULL);
INSERT INTO override_log VALUES (floor(random() * 1e15), 0, 0);

-- One that was removed stays for a while, so that replicas hear of it.
CREATE TABLE overrides (
    key bytea PRIMARY KEY,
    allowance bigint NOT NULL,
    expires bigint NOT NULL,
    description bytea NOT NULL,
    version bigint NOT NULL,
    is_set boolean NOT NULL
);
CREATE INDEX overrides_by_version ON overrides (version);
CREATE INDEX overrides_removed ON overrides (version) WHERE NOT is_set;

CREATE TABLE replicas (id bigint PRIMARY KEY, beat bigint NOT NULL);
