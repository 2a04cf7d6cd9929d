-- Jobs, runs, lanes and the outbox.
--
-- Lock order: user rows, then runs (by id), then lanes. Whoever starts from lanes (claims, timers, rescue) never
-- waits for a run. Values from users are JSON in `text` columns, because jsonb refuses NUL and rewrites numbers.

-- The time for backoffs, schedules and history. The test kit replaces it; leases use the real clock.
CREATE FUNCTION ns.clock() RETURNS timestamptz LANGUAGE sql VOLATILE AS 'SELECT clock_timestamp()';

CREATE TABLE ns.jobs (
    name text PRIMARY KEY,
    queue text NOT NULL,
    definition json NOT NULL,
    paused boolean NOT NULL DEFAULT false,
    registered_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE ns.workers (
    id uuid PRIMARY KEY,
    name text NOT NULL,
    application_name text NOT NULL,
    jobs text[] NOT NULL,
    queues text[] NOT NULL,
    concurrency int NOT NULL,
    busy int NOT NULL DEFAULT 0,
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at timestamptz NOT NULL
);

CREATE TABLE ns.leader (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    holder uuid,
    expires_at timestamptz NOT NULL,
    heartbeat_at timestamptz  -- when a core last consumed a heartbeat
);
INSERT INTO ns.leader (expires_at) VALUES ('epoch');

-- state: running, paused, or the final phase in lower case. phase, sequence, message and updated_at are those of
-- the latest status event. No CHECK holds this, since PostgreSQL would parse it again for every page.
CREATE TABLE ns.runs (
    id uuid PRIMARY KEY WITH (fillfactor = 45),  -- a run's end adds a second entry, which would split a full page
    created_at timestamptz NOT NULL,
    updated_at timestamptz NOT NULL,
    sequence bigint NOT NULL DEFAULT 1,
    success bigint NOT NULL DEFAULT 0,
    failed bigint NOT NULL DEFAULT 0,
    skipped bigint NOT NULL DEFAULT 0,
    pages bigint NOT NULL DEFAULT 0,
    open_lanes int NOT NULL,
    depth int NOT NULL DEFAULT 0,
    may_finish boolean NOT NULL DEFAULT true,  -- false for a replay that must not repeat the finish step
    job text NOT NULL,
    state text NOT NULL,
    phase text NOT NULL,
    message text NOT NULL,
    params text NOT NULL,
    total bigint,
    finished_at timestamptz,
    last_error text,
    command_id text,
    fingerprint text,  -- of the start's payload, to tell a duplicate from a reused id
    unique_key text,
    page_size int,
    parent_id uuid,
    original_id uuid,  -- on a replay: the first run of its line, to which the idempotency keys belong
    replay_id uuid,    -- the replay that took the remainder
    schedule text,
    scheduled_for timestamptz,
    traceparent text,
    watermark_key text,
    watermark text
) WITH (fillfactor = 80);
CREATE UNIQUE INDEX runs_by_command ON ns.runs (command_id) WHERE command_id IS NOT NULL;
CREATE UNIQUE INDEX runs_by_unique_key ON ns.runs (job, unique_key) WHERE unique_key IS NOT NULL AND finished_at IS NULL;
-- The condition always holds. It stops the planner from searching all of this index for an id when there are few runs.
CREATE INDEX runs_by_job ON ns.runs (job, id) WITH (fillfactor = 45) WHERE job IS NOT NULL;
CREATE INDEX runs_by_state ON ns.runs (state, id) WHERE state <> 'completed';
CREATE INDEX runs_by_parent ON ns.runs (parent_id, id) WHERE parent_id IS NOT NULL;
CREATE INDEX runs_by_schedule ON ns.runs (schedule, id) WHERE schedule IS NOT NULL;

-- state: ready -> running -> ready | waiting | done; waiting -> ready; any open state -> stopped, when the run ends
-- early. A completed run has no lanes, so this table stays as small as the work in hand.
CREATE TABLE ns.lanes (
    run_id uuid NOT NULL,
    due_at timestamptz NOT NULL,  -- ready since, or waiting until
    page bigint NOT NULL DEFAULT 1,
    version bigint NOT NULL DEFAULT 0,  -- counts commits, so that one sent twice applies once
    lane int NOT NULL,
    attempt int NOT NULL DEFAULT 1,
    crashes int NOT NULL DEFAULT 0,
    job text NOT NULL,
    state text NOT NULL,
    step text NOT NULL DEFAULT 'plan',  -- plan, page or finish
    token bigint,
    worker uuid,      -- the holder, while it is running
    plan text,        -- the lane's share of the source
    cursor text,
    memo text,        -- the worker's own bookkeeping
    pending text,     -- the unsettled parts of a page that is being retried or split
    page_state text,
    reason text,      -- why it waits
    PRIMARY KEY (run_id, lane) WITH (fillfactor = 45)  -- room for the entry that a claim adds
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
CREATE INDEX lanes_ready ON ns.lanes (job, due_at) WHERE state = 'ready';
CREATE INDEX lanes_waiting ON ns.lanes (due_at) WHERE state = 'waiting';
CREATE INDEX lanes_running ON ns.lanes (worker) WHERE state = 'running';

-- A run's ids, or the failed records that a replay covers, as JSON arrays of a fixed length.
CREATE TABLE ns.run_items (
    run_id uuid NOT NULL,
    list_id uuid NOT NULL,  -- the run that first stored the list; a replay carries its parent's along
    chunk int NOT NULL,
    items text NOT NULL,
    PRIMARY KEY (run_id, list_id, chunk)
);

CREATE TABLE ns.record_errors (
    run_id uuid NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    at timestamptz NOT NULL DEFAULT ns.clock(),
    page bigint NOT NULL,
    lane int NOT NULL,
    attempt int NOT NULL,
    key text NOT NULL,
    item text NOT NULL,  -- what a replay needs: the exact key, or the whole record
    cause text NOT NULL,
    message text NOT NULL,
    replay_id uuid,
    PRIMARY KEY (run_id, id)
);

CREATE TABLE ns.error_causes (
    run_id uuid NOT NULL,
    cause text NOT NULL,
    records bigint NOT NULL,
    key text NOT NULL,  -- key, message and traceback are those of the first such record
    message text NOT NULL,
    traceback text,
    PRIMARY KEY (run_id, cause)
);

-- What befell a run besides progress. event: Retrying, PageFailed, Crashed, Paused or Resumed.
CREATE TABLE ns.timeline (
    run_id uuid NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    at timestamptz NOT NULL DEFAULT ns.clock(),
    event text NOT NULL,
    lane int,
    page bigint,
    attempt int,
    message text NOT NULL,
    traceback text,
    PRIMARY KEY (run_id, id)
);

CREATE TABLE ns.dead_letters (
    id uuid PRIMARY KEY,
    created_at timestamptz NOT NULL,
    kind text NOT NULL CHECK (kind IN ('page', 'command', 'delivery')),
    state text NOT NULL DEFAULT 'open' CHECK (state IN ('open', 'replayed', 'discarded')),
    reason text NOT NULL,
    run_id uuid,
    job text,
    event json NOT NULL,  -- the DeadLetter as published
    payload text,         -- what a replay needs. It may hold secrets, so it is never shown or published
    resolved_at timestamptz,
    replay_id uuid
);
CREATE INDEX dead_letters_by_state ON ns.dead_letters (state, created_at, id);
CREATE INDEX dead_letters_by_run ON ns.dead_letters (run_id) WHERE run_id IS NOT NULL;

-- Commands whose job or run may be about to appear.
CREATE TABLE ns.held_commands (
    id text PRIMARY KEY,
    position bigint GENERATED ALWAYS AS IDENTITY,
    received text NOT NULL,
    expires_at timestamptz NOT NULL,
    job text,         -- what a start waits for
    run_id uuid,      -- what a pause, resume or cancel waits for: this or the next
    command_id text
);
CREATE INDEX held_starts_by_command ON ns.held_commands (command_id) WHERE job IS NOT NULL;

-- Pause, resume and cancel commands already obeyed. A start is remembered by its run.
CREATE TABLE ns.obeyed_commands (
    id text PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT ns.clock()
);
CREATE INDEX obeyed_commands_by_age ON ns.obeyed_commands (at);

CREATE TABLE ns.watermarks (
    job text NOT NULL,
    params_key text NOT NULL,
    watermark text NOT NULL,
    PRIMARY KEY (job, params_key)
);

CREATE TABLE ns.job_stats (
    minute timestamptz NOT NULL,
    job text NOT NULL,
    pages bigint NOT NULL,
    success bigint NOT NULL,
    failed bigint NOT NULL,
    skipped bigint NOT NULL,
    retries bigint NOT NULL,
    seconds float8 NOT NULL,
    max_seconds float8 NOT NULL,
    queries bigint NOT NULL,
    rows_written bigint NOT NULL,
    PRIMARY KEY (minute, job)
);

CREATE TYPE ns.status AS (
    run_id uuid, job text, command_id text, phase text, sequence bigint, message text, total bigint, success bigint,
    failed bigint, skipped bigint, parent_id uuid, schedule text, traceparent text, at timestamptz
);
CREATE TYPE ns.continuation AS (run_id uuid, job text, lane int, page bigint, attempt int, cursor text);

-- One row holds all that a statement has to say, and is inserted under the locks of its runs: so id order is
-- sequence order for each run. Exactly one of the three arrays is set, according to the kind.
CREATE TABLE ns.outbox (
    kind text NOT NULL,  -- work, status or dead-letter
    id bigint GENERATED ALWAYS AS IDENTITY,
    created_at timestamptz NOT NULL DEFAULT now(),
    size int NOT NULL,
    continuations ns.continuation[],
    statuses ns.status[],
    dead_letters text[],
    PRIMARY KEY (kind, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_delay = 0,
        vacuum_truncate = false);
-- Compressing rows that live for milliseconds is wasted work.
ALTER TABLE ns.outbox ALTER continuations SET STORAGE EXTERNAL, ALTER statuses SET STORAGE EXTERNAL;
