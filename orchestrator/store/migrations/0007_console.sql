-- For the lists of dead letters in every state, and of one job. No page that succeeds writes to this table.
CREATE INDEX dead_letters_by_age ON ns.dead_letters (created_at, id);
CREATE INDEX dead_letters_by_job ON ns.dead_letters (job, created_at, id) WHERE job IS NOT NULL;
