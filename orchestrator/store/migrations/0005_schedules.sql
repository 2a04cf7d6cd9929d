-- Recurring schedules. What became of their runs is read from `runs`, so a page's commit never touches these tables.

-- Whoever writes a schedule holds this row's lock. That gives one firing per slot, and a cap that holds across replicas.
CREATE TABLE ns.scheduler (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    heartbeat float8,   -- in seconds, of the core that started last
    reviewed_jobs text  -- the state of `jobs` against which the schedules with an error were last checked
);
INSERT INTO ns.scheduler DEFAULT VALUES;

CREATE TABLE ns.schedules (
    name text COLLATE "C" PRIMARY KEY,
    job text NOT NULL,
    every text,
    cron text,
    timezone text,
    params text NOT NULL,
    overlap text NOT NULL CHECK (overlap IN ('skip', 'queue', 'allow')),
    jitter float8 NOT NULL,
    configured boolean NOT NULL,  -- `enabled`, as the configuration has it
    source text NOT NULL CHECK (source IN ('file', 'client')),
    words text NOT NULL,
    removed boolean NOT NULL,
    switched boolean,     -- an operator's enable or disable, which outranks `configured`
    cadence text,         -- the last valid one in canonical form, so that a typo and its fix keep the anchor
    anchor timestamptz,
    due_at timestamptz,   -- the next slot
    fire_at timestamptz,  -- that slot plus jitter. Null while the schedule is disabled or has an error
    error text,
    missed bigint NOT NULL,
    skipped bigint NOT NULL,
    last_skipped_at timestamptz
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX schedules_due ON ns.schedules (fire_at) WHERE fire_at IS NOT NULL;
CREATE INDEX schedules_in_error ON ns.schedules (name) WHERE error IS NOT NULL;

CREATE INDEX runs_live_by_schedule ON ns.runs (schedule) WHERE schedule IS NOT NULL AND finished_at IS NULL;

-- Which version of the file is in force. Times here are the real clock's.
CREATE TABLE ns.schedule_file (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    hash text,
    earlier_hashes text[] NOT NULL DEFAULT '{}',
    applied_at timestamptz NOT NULL DEFAULT 'epoch',
    held_until timestamptz NOT NULL DEFAULT 'epoch',  -- renewed by the replicas that watch this version
    problem text,
    problem_until timestamptz NOT NULL DEFAULT 'epoch'  -- renewed by the replica that cannot read its file
);
INSERT INTO ns.schedule_file DEFAULT VALUES;
