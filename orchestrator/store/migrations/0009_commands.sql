-- What a held command waits for: a start for its job; a pause, resume or cancel for its run_id or command_id.
ALTER TABLE ns.held_commands ADD job text, ADD run_id uuid, ADD command_id text;
CREATE INDEX held_starts_by_command ON ns.held_commands (command_id) WHERE job IS NOT NULL;
