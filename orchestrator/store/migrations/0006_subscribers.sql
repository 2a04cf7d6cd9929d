-- Where subscribers began, the events they must try again, and the events whose staged writes have committed.

-- An offset of the local bus means nothing on Kafka, so each bus has its own starting point.
CREATE TABLE ns.subscribers (
    name text NOT NULL,
    bus text NOT NULL CHECK (bus IN ('kafka', 'local')),
    offsets json NOT NULL,  -- of the status topic, by partition number
    registered_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (name, bus)
);

-- While a run has a row here, its events queue in parked_events. Adding events and removing the row both lock it.
CREATE TABLE ns.parked_runs (
    subscriber text NOT NULL,
    run_id uuid NOT NULL,
    due_at timestamptz NOT NULL,
    token uuid,              -- of the replica that is delivering them
    held_until timestamptz,  -- by the real clock
    PRIMARY KEY (subscriber, run_id)
);
CREATE INDEX parked_runs_by_due ON ns.parked_runs (subscriber, due_at);

CREATE TABLE ns.parked_events (
    subscriber text NOT NULL,
    run_id uuid NOT NULL,
    sequence bigint NOT NULL,
    due_at timestamptz NOT NULL,
    attempt int NOT NULL,  -- the next one
    reason text,           -- why the last one failed
    replay_of uuid,        -- the dead letter that it came back from
    event text NOT NULL,
    PRIMARY KEY (subscriber, run_id, sequence),
    FOREIGN KEY (subscriber, run_id) REFERENCES ns.parked_runs ON DELETE CASCADE
);

-- Inserted in the transaction of a delivery's staged writes. A handler that stages nothing leaves none.
CREATE TABLE ns.delivery_receipts (
    subscriber text NOT NULL,
    run_id uuid NOT NULL,
    sequence bigint NOT NULL,
    at timestamptz NOT NULL DEFAULT ns.clock(),
    PRIMARY KEY (subscriber, run_id, sequence)
);
CREATE INDEX delivery_receipts_by_age ON ns.delivery_receipts (at);
