-- Sources other than the wire: transcripts, hooks and the Codex app-server.

ALTER TABLE items_rows ADD COLUMN source TEXT DEFAULT 'wire';
CREATE OR REPLACE VIEW items AS SELECT
    user_id, id, session_id, thread_id, parent_id, position, kind, text, call_id, name, tool, skill,
    is_error, duration_ms, recovered, size, model_call_id, record_id, at, source
FROM items_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

ALTER TABLE calls_rows ADD COLUMN source TEXT DEFAULT 'wire';
CREATE OR REPLACE VIEW calls AS SELECT
    user_id, id, host, directory, repository, branch, client, client_version, labels, input_tokens,
    output_tokens, cache_read_tokens, cache_write_5m_tokens, cache_write_1h_tokens,
    reasoning_tokens, web_searches, session_id, thread_id, record_id, response_id, purpose, family,
    upstream, model, status, http_status, stop_reason, error, started_at, duration_ms,
    first_token_ms, usage, steps, service_tier, speed, region, subscription, rate_limits, system_id,
    tools_id, last_input_id, system_tokens, tools_tokens, message_tokens, provider, cost_usd,
    price_version, price_note, source
FROM calls_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

ALTER TABLE sessions_rows ADD COLUMN sources JSONB DEFAULT '["wire"]';
ALTER TABLE sessions_rows ADD COLUMN originator TEXT;
ALTER TABLE sessions_rows ADD COLUMN surface TEXT;
ALTER TABLE sessions_rows ADD COLUMN terminal JSONB;
ALTER TABLE sessions_rows ADD COLUMN state TEXT;
ALTER TABLE sessions_rows ADD COLUMN state_at TIMESTAMPTZ;
ALTER TABLE sessions_rows ADD COLUMN state_launch_id TEXT;
ALTER TABLE sessions_rows ADD COLUMN pid BIGINT;
ALTER TABLE sessions_rows ADD COLUMN approval JSONB;
ALTER TABLE sessions_rows ADD COLUMN live_subagents BIGINT DEFAULT 0;
ALTER TABLE sessions_rows ADD COLUMN archived BOOLEAN DEFAULT FALSE;
ALTER TABLE sessions_rows ADD COLUMN refused JSONB DEFAULT '{}';
CREATE OR REPLACE VIEW sessions AS SELECT
    user_id, id, host, directory, repository, branch, client, client_version, labels, launch_id,
    forked_from, started_at, last_at, parser_version,
    coalesce(
        (SELECT text FROM titles WHERE titles.user_id = sessions_rows.user_id AND titles.id = title_id), title
    ) AS title,
    (SELECT session_id FROM titles WHERE titles.user_id = sessions_rows.user_id AND titles.id = title_id)
        AS title_session_id,
    sources, originator, surface, terminal,
    coalesce(
        (SELECT 'ended' FROM launches WHERE launches.user_id = sessions_rows.user_id
            AND launches.id = state_launch_id AND ended_at IS NOT NULL),
        state
    ) AS state,
    state_at, state_launch_id, pid, approval, live_subagents, archived, refused
FROM sessions_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE TABLE events_rows (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    revision BIGINT NOT NULL,
    deleted BOOLEAN NOT NULL,
    session_id TEXT,
    thread_id TEXT,
    source TEXT,
    type TEXT,
    payload JSONB,
    at TIMESTAMPTZ,
    PRIMARY KEY (generation, user_id, id)
);
CREATE INDEX events_by_session ON events_rows (generation, user_id, session_id, revision);
CREATE VIEW events AS SELECT
    user_id, id, session_id, thread_id, source, type, payload, at
FROM events_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;
