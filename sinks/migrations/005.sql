-- The dashboard.

-- Each time that an admin was shown another person's text. It holds ids, and none of that text.
CREATE TABLE admin_reads (
    at TIMESTAMPTZ NOT NULL,
    reader TEXT NOT NULL,
    user_id TEXT NOT NULL,  -- whose text it was
    what TEXT NOT NULL,
    target TEXT NOT NULL  -- the id of a session or of a prompt, or a machine's name
);
CREATE INDEX admin_reads_by_time ON admin_reads (at);
CREATE INDEX admin_reads_by_user ON admin_reads (user_id, at);

-- When the session's latest record arrived, which tells a machine's lag.
ALTER TABLE archive_sessions ADD COLUMN filed_at TIMESTAMPTZ;

CREATE INDEX calls_throttled ON calls_rows (generation, started_at) WHERE http_status = 429;
