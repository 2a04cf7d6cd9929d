-- The state changes of runs and lanes, each for a whole batch in one round trip.
--
-- A plan cached while these tables were empty would scan them once they are full. The hot functions therefore
-- allow the planner nothing but look-ups by index, and join by `= ANY (ARRAY[id])`: a plain `=` would let it walk
-- the whole index, for its order.

CREATE FUNCTION ns.status_of(r ns.runs) RETURNS ns.status LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(r.id, r.job, r.command_id, r.phase, r.sequence, r.message, r.total, r.success, r.failed, r.skipped,
               r.parent_id, r.schedule, r.traceparent, r.updated_at)::ns.status
$$;

-- The cursor in a continuation is for readers only; a worker takes it from the lane.
CREATE FUNCTION ns.continuation_of(l ns.lanes) RETURNS ns.continuation LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(l.run_id, l.job, l.lane, l.page, l.attempt,
               CASE WHEN octet_length(l.cursor) <= 1000 THEN l.cursor END)::ns.continuation
$$;

CREATE FUNCTION ns.announce(statuses ns.status[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF statuses IS NOT NULL THEN
        INSERT INTO ns.outbox (kind, size, statuses) VALUES ('status', cardinality(statuses), statuses);
    END IF;
END $$;

-- The notification spells out a lone continuation, which saves the relay a read.
CREATE FUNCTION ns.send_work(continuations ns.continuation[]) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    c ns.continuation := continuations[1];
    row_id bigint;
BEGIN
    IF continuations IS NULL THEN
        RETURN 0;
    END IF;
    INSERT INTO ns.outbox (kind, size, continuations) VALUES ('work', cardinality(continuations), continuations)
    RETURNING id INTO row_id;
    PERFORM pg_notify('ns.outbox', CASE WHEN cardinality(continuations) = 1 AND c.cursor IS NULL
                                        THEN concat_ws(' ', row_id, c.run_id, c.job, c.lane, c.page, c.attempt) END);
    RETURN cardinality(continuations);
END $$;

CREATE TYPE ns.new_run AS (
    id uuid, job text, params text, plan text, total bigint, page_size int, command_id text, fingerprint text,
    unique_key text, start_at timestamptz, delay float8, parent_id uuid, depth int, schedule text,
    scheduled_for timestamptz, traceparent text
);

-- Leaves out, and returns as `refused`, the runs whose id, command id or uniqueness key is taken.
CREATE FUNCTION ns.start_runs(new_runs ns.new_run[], OUT at timestamptz, OUT refused uuid[]) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_nestloop = off SET jit = off AS $$
DECLARE
    statuses ns.status[];
    continuations ns.continuation[];
BEGIN
    at := ns.clock();
    WITH run AS (
        INSERT INTO ns.runs AS r (id, created_at, updated_at, open_lanes, depth, job, state, phase, message, params,
                                  total, command_id, fingerprint, unique_key, page_size, parent_id, schedule,
                                  scheduled_for, traceparent)
        SELECT n.id, at, at, 1, n.depth, n.job, 'running', 'Started', 'Started', n.params, n.total, n.command_id,
               n.fingerprint, n.unique_key, n.page_size, n.parent_id, n.schedule, n.scheduled_for, n.traceparent
        FROM unnest(new_runs) n
        ON CONFLICT DO NOTHING
        RETURNING r.id, ns.status_of(r) AS status
    ), lane AS (
        INSERT INTO ns.lanes AS l (run_id, lane, job, plan, state, due_at, reason)
        SELECT n.id, 0, n.job, n.plan, CASE WHEN n.due_at > at THEN 'waiting' ELSE 'ready' END, greatest(n.due_at, at),
               CASE WHEN n.due_at > at THEN 'Asked to start later' END
        FROM (SELECT *, coalesce(start_at, at + delay * interval '1 second') AS due_at FROM unnest(new_runs)) n
        JOIN run USING (id)
        RETURNING l.state, ns.continuation_of(l) AS continuation
    )
    SELECT (SELECT array_agg(status) FROM run), (SELECT array_agg(continuation) FROM lane WHERE state = 'ready')
    INTO statuses, continuations;
    IF cardinality(statuses) IS DISTINCT FROM cardinality(new_runs) THEN
        refused := ARRAY(SELECT id FROM unnest(new_runs) EXCEPT SELECT run_id FROM unnest(statuses));
    END IF;
    PERFORM ns.announce(statuses), ns.send_work(continuations);
END $$;

CREATE TYPE ns.wanted_lane AS (run_id uuid, lane int, page bigint, attempt int, token bigint);
CREATE TYPE ns.claimed_lane AS (
    token bigint, version bigint, step text, crashes int, plan text, cursor text, memo text, pending text,
    page_state text, params text, page_size int, depth int, original_id uuid, scheduled_for timestamptz,
    traceparent text, has_watermarks boolean
);

-- A claim is not flushed: if a crash loses it, the page's commit is fenced and the lane is still ready.
CREATE FUNCTION ns.claim_lanes(claimant uuid, wanted ns.wanted_lane[]) RETURNS SETOF ns.claimed_lane LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    RETURN QUERY
    UPDATE ns.lanes l SET state = 'running', token = w.token, worker = claimant, reason = NULL
    FROM unnest(wanted) w,
         LATERAL (SELECT r.state, r.params, r.page_size, r.depth, r.original_id, r.scheduled_for, r.traceparent
                  FROM ns.runs r WHERE r.id = w.run_id OFFSET 0) r
    WHERE l.run_id = ANY (ARRAY[w.run_id]) AND l.lane = w.lane AND l.page = w.page AND l.attempt = w.attempt
      -- The same token again is a claim whose reply was lost. The CASE keeps the partial indexes out of the plan.
      AND CASE WHEN l.token = w.token THEN true ELSE l.state = 'ready' END
      AND r.state = 'running' AND l.job <> ALL (ARRAY(SELECT name FROM ns.jobs WHERE paused))
    RETURNING l.token, l.version, l.step, l.crashes, l.plan, l.cursor, l.memo, l.pending, l.page_state, r.params,
              r.page_size, r.depth, r.original_id, r.scheduled_for, r.traceparent,
              EXISTS (SELECT FROM ns.watermarks m WHERE m.job = l.job OFFSET 0);
END $$;

CREATE TYPE ns.ending AS (run_id uuid, phase text, message text);

-- The caller holds the runs' locks and has seen that they are live. Stopping the lanes fences their holders.
CREATE FUNCTION ns.end_runs(endings ns.ending[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    moment timestamptz := ns.clock();
    statuses ns.status[];
    completed uuid[];
    stopped uuid[];
    marked uuid[];
BEGIN
    WITH run AS (
        UPDATE ns.runs r
        SET state = lower(e.phase), phase = e.phase, message = e.message, sequence = r.sequence + 1,
            updated_at = moment, finished_at = moment, open_lanes = 0,
            total = CASE e.phase WHEN 'Completed' THEN r.success + r.failed + r.skipped ELSE r.total END,
            last_error = CASE e.phase WHEN 'Failed' THEN e.message ELSE r.last_error END
        FROM unnest(endings) e WHERE r.id = ANY (ARRAY[e.run_id])
        RETURNING r.id, r.phase = 'Completed' AS done, r.failed = 0 AND r.watermark IS NOT NULL AS has_watermark,
                  ns.status_of(r) AS status
    )
    SELECT array_agg(status), array_agg(id) FILTER (WHERE done), array_agg(id) FILTER (WHERE NOT done),
           array_agg(id) FILTER (WHERE done AND has_watermark)
    INTO statuses, completed, stopped, marked FROM run;
    PERFORM ns.announce(statuses);
    IF completed IS NOT NULL THEN
        DELETE FROM ns.lanes WHERE run_id = ANY (completed);
    END IF;
    IF stopped IS NOT NULL THEN
        UPDATE ns.lanes SET state = 'stopped', token = NULL, worker = NULL, reason = NULL,
                            crashes = crashes + (state = 'running')::int  -- so that a replay knows it was interrupted
        WHERE run_id = ANY (stopped) AND state <> 'done';
    END IF;
    IF marked IS NOT NULL THEN
        INSERT INTO ns.watermarks
        SELECT DISTINCT ON (job, watermark_key) job, watermark_key, watermark
        FROM ns.runs WHERE id = ANY (marked) ORDER BY job, watermark_key, id DESC
        ON CONFLICT (job, params_key) DO UPDATE SET watermark = excluded.watermark;
    END IF;
END $$;

-- For a run that has failed or has no open lane. A null phase means that its finish step comes first.
CREATE FUNCTION ns.ending_of(r ns.runs, fatal text, max_failed bigint, has_finish boolean) RETURNS ns.ending
LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE
        WHEN fatal IS NOT NULL THEN (r.id, 'Failed', fatal)::ns.ending
        WHEN r.failed > max_failed THEN (r.id, 'Failed', 'More records failed than max_failed allows')::ns.ending
        -- A replay that carries on an unfinished run counts that run's successes.
        WHEN r.failed > 0 AND r.success = 0 AND NOT (r.may_finish AND EXISTS (
            SELECT FROM ns.runs WHERE id = r.original_id AND success > 0
        )) THEN (r.id, 'Failed', concat('No record succeeded. ', r.last_error))::ns.ending
        WHEN has_finish AND r.may_finish THEN (r.id, NULL, NULL)::ns.ending
        ELSE (r.id, 'Completed', 'Completed')::ns.ending
    END;
END $$;

-- `round` is 1, then 2 and so on for further pages of the same run in one batch. `state` is the lane's next state:
-- 'running' claims its next page. A null `phase` announces nothing, and a null `delay` or `page_state` changes nothing.
CREATE TYPE ns.checkpoint AS (
    round int, run_id uuid, lane int, token bigint, version bigint, state text, step text, page bigint, attempt int,
    crashes int, cursor text, memo text, pending text, page_state text, delay float8, reason text, success int,
    failed int, skipped int, pages int, phase text, message text, fatal text, max_failed bigint, has_finish boolean
);

-- The commonest commit: a lone page that goes straight on to its next. Setting up the statement of `commit_pages`
-- would cost a third more. False if that is needed after all, and then nothing is changed.
CREATE FUNCTION ns.turn_page(c ns.checkpoint, moment timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    statuses ns.status[];
BEGIN
    IF c.state <> 'running' OR c.phase IS NULL OR c.failed > 0 OR c.fatal IS NOT NULL OR c.delay IS NOT NULL THEN
        RETURN false;
    END IF;
    UPDATE ns.runs r
    SET success = r.success + c.success, skipped = r.skipped + c.skipped, pages = r.pages + c.pages,
        sequence = r.sequence + 1, phase = c.phase, message = c.message, updated_at = moment
    WHERE r.id = c.run_id
      -- The CASE keeps the partial indexes out of the plan.
      AND CASE WHEN r.state <> 'running' OR r.failed > c.max_failed THEN false
               ELSE NOT (SELECT j.paused FROM ns.jobs j WHERE j.name = r.job) END
    RETURNING ARRAY[ns.status_of(r)] INTO statuses;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE ns.lanes l
    SET version = l.version + 1, step = c.step, page = c.page, attempt = c.attempt, crashes = c.crashes,
        cursor = c.cursor, memo = c.memo, pending = c.pending, reason = c.reason,
        page_state = coalesce(c.page_state, l.page_state)
    WHERE l.run_id = c.run_id AND l.lane = c.lane AND l.token = c.token AND l.version = c.version;
    IF NOT FOUND THEN
        RAISE 'A lane has changed hands' USING ERRCODE = 'OF001', DETAIL = ARRAY[c.token];
    END IF;
    INSERT INTO ns.outbox (kind, size, statuses) VALUES ('status', 1, statuses);
    RETURN true;
END $$;

-- Takes the checkpoints in the order of their runs, which is the order of the locks, and returns the runs that must
-- not go on. If any checkpoint fails its fence, nothing is changed, and the error's detail lists those tokens.
-- That is rare, and spares every other commit a statement that only locks.
CREATE FUNCTION ns.commit_pages(checkpoints ns.checkpoint[], round_sizes int[]) RETURNS uuid[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    moment timestamptz := ns.clock();
    passed bigint[];
    halted uuid[];
    endings ns.ending[];
    statuses ns.status[];
    paused uuid[];
BEGIN
    IF cardinality(checkpoints) = 1 THEN
        IF ns.turn_page(checkpoints[1], moment) THEN
            RETURN NULL;
        END IF;
    END IF;
    FOR this_round IN 1..cardinality(round_sizes) LOOP
        WITH run AS (
            UPDATE ns.runs r
            SET success = r.success + c.success, failed = r.failed + c.failed, skipped = r.skipped + c.skipped,
                pages = r.pages + c.pages, open_lanes = r.open_lanes - (c.state = 'done')::int,
                sequence = r.sequence + (c.phase IS NOT NULL)::int, phase = coalesce(c.phase, r.phase),
                message = coalesce(c.message, r.message),
                updated_at = CASE WHEN c.phase IS NULL THEN r.updated_at ELSE moment END
            FROM unnest(checkpoints) c WHERE c.round = this_round AND r.id = ANY (ARRAY[c.run_id])
            RETURNING c.run_id, c.lane, c.token, c.version, c.state, c.step, c.page, c.attempt, c.crashes, c.cursor,
                      c.memo, c.pending, c.page_state, c.delay, c.reason, c.phase, ns.status_of(r) AS status,
                      r.state = 'paused' OR (SELECT j.paused FROM ns.jobs j WHERE j.name = r.job) AS is_paused,
                      CASE WHEN r.open_lanes = 0 OR c.fatal IS NOT NULL OR r.failed > c.max_failed
                           THEN ns.ending_of(r, c.fatal, c.max_failed, c.has_finish) END AS ending
        ), lane AS (
            UPDATE ns.lanes l
            SET state = CASE WHEN (c.ending).phase = 'Completed' THEN l.state  -- deleted below, so spare the indexes
                             WHEN c.state = 'running' AND c.is_paused THEN 'ready' ELSE c.state END,
                token = CASE WHEN c.state = 'running' AND NOT c.is_paused THEN l.token END,
                due_at = CASE WHEN c.delay IS NULL THEN l.due_at ELSE moment + c.delay * interval '1 second' END,
                version = l.version + 1, step = c.step, page = c.page, attempt = c.attempt, crashes = c.crashes,
                cursor = c.cursor, memo = c.memo, pending = c.pending, reason = c.reason,
                page_state = coalesce(c.page_state, l.page_state)
            FROM run c
            WHERE l.run_id = ANY (ARRAY[c.run_id]) AND l.lane = c.lane AND l.token = c.token AND l.version = c.version
            RETURNING c.token
        )
        SELECT ARRAY(SELECT token FROM lane), array_agg(status) FILTER (WHERE phase IS NOT NULL),
               array_agg(run_id) FILTER (WHERE is_paused), array_agg(ending) FILTER (WHERE ending IS DISTINCT FROM NULL)
        INTO passed, statuses, paused, endings FROM run;
        IF cardinality(passed) < round_sizes[this_round] THEN
            RAISE 'A lane has changed hands, or its run has ended' USING ERRCODE = 'OF001',
                DETAIL = ARRAY(SELECT token FROM unnest(checkpoints) WHERE round = this_round AND token <> ALL (passed));
        END IF;
        halted := halted || paused;
        IF statuses IS NOT NULL THEN
            INSERT INTO ns.outbox (kind, size, statuses) VALUES ('status', cardinality(statuses), statuses);
        END IF;
        IF endings IS NOT NULL THEN
            PERFORM ns.end_runs(ARRAY(SELECT e FROM unnest(endings) e WHERE phase IS NOT NULL));
            PERFORM ns.open_finish(array_agg(run_id)) FROM unnest(endings) WHERE phase IS NULL HAVING count(*) > 0;
            halted := halted || ARRAY(SELECT run_id FROM unnest(endings) WHERE phase = 'Failed');
        END IF;
    END LOOP;
    RETURN halted;
END $$;

CREATE TYPE ns.last_page AS (
    run_id uuid, lane int, token bigint, version bigint, success int, skipped int, message text
);

-- The commonest ending, at half the cost of `commit_pages`: the last open lane of a run with no failed record, no
-- watermark and no finish step. Fences as that does, and returns the tokens of the pages that it leaves to it.
CREATE FUNCTION ns.complete_runs(last_pages ns.last_page[]) RETURNS bigint[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    moment timestamptz := ns.clock();
    ended bigint[];
    fenced bigint[];
    statuses ns.status[];
BEGIN
    WITH run AS (
        UPDATE ns.runs r
        SET success = r.success + c.success, skipped = r.skipped + c.skipped, pages = r.pages + 1, open_lanes = 0,
            total = r.success + c.success + r.skipped + c.skipped, sequence = r.sequence + 2, state = 'completed',
            phase = 'Completed', message = 'Completed', updated_at = moment, finished_at = moment
        FROM unnest(last_pages) c, LATERAL (SELECT ctid, total FROM ns.runs WHERE id = c.run_id OFFSET 0) before
        -- By ctid, so that one look-up finds the row and its former total.
        WHERE r.ctid = before.ctid AND r.open_lanes = 1 AND r.failed = 0 AND r.watermark IS NULL
        RETURNING c.run_id, c.lane, c.token, c.version, ns.status_of(r) AS completed,
                  ROW(r.id, r.job, r.command_id, 'Progress', r.sequence - 1, c.message, before.total, r.success,
                      r.failed, r.skipped, r.parent_id, r.schedule, r.traceparent, moment)::ns.status AS progress
    ), lane AS (
        DELETE FROM ns.lanes WHERE run_id = ANY (ARRAY(SELECT run_id FROM run)) RETURNING run_id, lane, token, version
    )
    SELECT array_agg(token), array_agg(progress) || array_agg(completed), ARRAY(
        SELECT token FROM (SELECT run_id, lane, token, version FROM run EXCEPT SELECT * FROM lane) unheld)
    INTO ended, statuses, fenced FROM run;
    IF fenced <> '{}' THEN
        RAISE 'A lane has changed hands' USING ERRCODE = 'OF001', DETAIL = fenced;
    END IF;
    PERFORM ns.announce(statuses);
    IF cardinality(ended) = cardinality(last_pages) THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT token FROM unnest(last_pages) EXCEPT SELECT unnest(ended));
END $$;

-- Undoes a statement in which an update found fewer rows than it was given.
CREATE FUNCTION ns.all_written(written bigint, given bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF written <> given THEN
        RAISE 'Wrote % of % rows', written, given USING ERRCODE = 'no_data_found';
    END IF;
    RETURN true;
END $$;

-- The finish step takes over lane 0 once every lane is done.
CREATE FUNCTION ns.open_finish(run_ids uuid[]) RETURNS void LANGUAGE sql AS $$
    UPDATE ns.runs SET open_lanes = 1 WHERE id = ANY (run_ids);
    WITH lane AS (
        UPDATE ns.lanes l SET state = 'ready', step = 'finish', attempt = 1, due_at = ns.clock(), pending = NULL
        WHERE run_id = ANY (run_ids) AND lane = 0 RETURNING ns.continuation_of(l) AS continuation
    )
    SELECT ns.send_work(array_agg(continuation)) FROM lane;
$$;
