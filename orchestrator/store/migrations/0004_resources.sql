-- Limits and a breaker that all workers share.

CREATE TABLE ns.resources (
    name text PRIMARY KEY,
    rate float8,      -- calls a second
    concurrency int,
    next_at timestamptz NOT NULL DEFAULT 'epoch',        -- the first moment that the rate has not given away
    blocked_until timestamptz NOT NULL DEFAULT 'epoch',  -- by a Retry-After
    failures int NOT NULL DEFAULT 0,                     -- in a row
    failing_since timestamptz,
    failed_at timestamptz,
    open_until timestamptz,  -- set while the breaker is open: when the next probe may go
    prober uuid,             -- the worker whose probe is under way
    last_error text
) WITH (fillfactor = 20);

CREATE TABLE ns.permits (
    resource text NOT NULL REFERENCES ns.resources,
    worker uuid NOT NULL REFERENCES ns.workers ON DELETE CASCADE,
    held int NOT NULL,
    waiting_since timestamptz,
    seen_at timestamptz NOT NULL,
    PRIMARY KEY (resource, worker)
) WITH (fillfactor = 20);

-- A worker says what it holds and wants, and how its calls have gone since it last asked. The `granted` calls may
-- start `delay` seconds from now, one interval of the rate apart. With none granted, `delay` is when to ask again.
CREATE FUNCTION ns.exchange_permits(
    resource_name text, holder uuid, holding int, wanted int, probing boolean, succeeded boolean, new_failures int,
    error text, block_for float8, threshold int, max_outage float8,
    OUT granted int, OUT delay float8, OUT is_open boolean, OUT failures int, OUT failing_for float8
) LANGUAGE plpgsql AS $$
DECLARE
    horizon CONSTANT float8 := 0.05;
    poll CONSTANT float8 := 0.015;
    r ns.resources;
    moment timestamptz;  -- may jump in tests, which then need not wait for a slow rate
    instant timestamptz;  -- never jumps
    since timestamptz;
BEGIN
    -- Permits matter only to live workers, so they need not outlive a crash of the server.
    PERFORM set_config('synchronous_commit', 'off', true);
    SELECT * INTO STRICT r FROM ns.resources WHERE name = resource_name FOR NO KEY UPDATE;
    moment := ns.clock();
    instant := clock_timestamp();
    SELECT waiting_since INTO since FROM ns.permits WHERE resource = resource_name AND worker = holder;
    since := coalesce(since, instant);

    -- Old failures say nothing of today, and would leave the next outage no patience.
    IF succeeded OR r.failed_at < moment - greatest(max_outage, 3600) * interval '1 second' THEN
        r.failures := 0; r.failing_since := NULL; r.open_until := NULL; r.prober := NULL;
    END IF;
    IF new_failures > 0 THEN
        r.failures := r.failures + new_failures;
        -- Time in which nobody called counts for ten minutes at most.
        r.failing_since := coalesce(r.failing_since + greatest(moment - r.failed_at - '10 minutes', '0'), moment);
        r.failed_at := moment;
        r.last_error := error;
        IF r.failures >= threshold THEN
            r.open_until := moment + least(greatest((moment - r.failing_since) / 2, '1 second'), '1 minute');
        END IF;
    END IF;
    IF r.prober = holder AND NOT probing OR NOT EXISTS (SELECT FROM ns.workers WHERE id = r.prober) THEN
        r.prober := NULL;
    END IF;
    IF block_for > 0 THEN
        r.blocked_until := greatest(r.blocked_until, moment + block_for * interval '1 second');
    END IF;

    granted := wanted;
    delay := extract(epoch FROM greatest(r.blocked_until, r.open_until, moment) - moment);
    IF delay > 0 OR r.prober IS NOT NULL THEN
        granted := 0;
        delay := greatest(delay, poll);
    ELSIF wanted > 0 THEN
        IF r.open_until IS NOT NULL THEN
            granted := 1;
        END IF;
        -- A worker that has waited longer and holds no more goes first, or a busy one would keep every permit.
        SELECT CASE WHEN bool_or(held <= holding AND waiting_since < since AND seen_at > instant - interval '0.1 s')
                    THEN 0 ELSE greatest(0, least(granted, r.concurrency - holding - coalesce(sum(held), 0))) END
        INTO granted FROM ns.permits WHERE resource = resource_name AND worker <> holder;
        delay := extract(epoch FROM greatest(r.next_at, moment) - moment);
        IF r.rate IS NOT NULL THEN
            granted := greatest(0, least(granted, floor((horizon - delay) * r.rate) + 1));
            r.next_at := moment + (delay + granted / r.rate) * interval '1 second';
        END IF;
        IF granted = 0 THEN
            delay := greatest(delay - horizon, poll);
        ELSIF r.open_until IS NOT NULL THEN
            r.prober := holder;
        END IF;
    END IF;

    UPDATE ns.resources
    SET next_at = r.next_at, blocked_until = r.blocked_until, failures = r.failures, failing_since = r.failing_since,
        failed_at = r.failed_at, open_until = r.open_until, prober = r.prober, last_error = r.last_error
    WHERE name = resource_name;
    INSERT INTO ns.permits
    VALUES (resource_name, holder, holding + granted,
            CASE WHEN granted = wanted THEN NULL WHEN granted > 0 THEN instant ELSE since END, instant)
    ON CONFLICT (resource, worker) DO UPDATE
    SET held = excluded.held, waiting_since = excluded.waiting_since, seen_at = excluded.seen_at;
    is_open := r.open_until IS NOT NULL;
    failures := r.failures;
    failing_for := coalesce(extract(epoch FROM moment - r.failing_since), 0);
END $$;
