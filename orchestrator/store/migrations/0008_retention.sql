-- Runs that retention has deleted, and whose lanes, items, errors and timeline it has yet to delete.
-- The run goes first, so that a replay finds either all of a run or none of it.
CREATE TABLE ns.pruned_runs (run_id uuid PRIMARY KEY) WITH (vacuum_truncate = false);
