-- The durable topics of the local bus. With Kafka these tables stay empty.

-- Appends take their offsets under this row's lock, so offset order is commit order and has no gaps.
CREATE TABLE ns.journal_topics (
    topic text PRIMARY KEY,
    end_offset bigint NOT NULL
) WITH (fillfactor = 10);

-- One row per publish.
CREATE TABLE ns.journal_batches (
    topic text NOT NULL,
    end_offset bigint NOT NULL,
    records int NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    payload bytea NOT NULL,
    PRIMARY KEY (topic, end_offset)
);
-- Compressing a batch takes longer than writing it.
ALTER TABLE ns.journal_batches ALTER payload SET STORAGE EXTERNAL;

CREATE TABLE ns.journal_offsets (
    topic text NOT NULL,
    group_name text NOT NULL,
    next_offset bigint NOT NULL,
    PRIMARY KEY (topic, group_name)
) WITH (fillfactor = 10);
