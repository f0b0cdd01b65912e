-- The same statements serve PostgreSQL and SQLite.

-- Raw messages, filed before any parsing. A record gets its position once all its parts are here.
CREATE TABLE archive (
    user_id TEXT NOT NULL,
    stream TEXT NOT NULL,
    seq BIGINT NOT NULL,
    part INTEGER NOT NULL,
    session_id TEXT NOT NULL,
    kind TEXT NOT NULL,
    at TIMESTAMPTZ NOT NULL,
    position BIGINT,  -- among the user's records
    ordinal BIGINT,  -- among the session's
    message BYTEA NOT NULL,
    PRIMARY KEY (user_id, stream, seq, part)
);
CREATE INDEX archive_by_session ON archive (user_id, session_id, ordinal);
CREATE INDEX archive_by_position ON archive (user_id, position);

CREATE TABLE archive_users (user_id TEXT PRIMARY KEY, last_position BIGINT NOT NULL);

CREATE TABLE archive_sessions (
    user_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    last_ordinal BIGINT NOT NULL,
    first_at TIMESTAMPTZ NOT NULL,
    last_at TIMESTAMPTZ NOT NULL,
    PRIMARY KEY (user_id, session_id)
);
CREATE INDEX archive_sessions_by_age ON archive_sessions (last_at);

CREATE TABLE offsets (
    topic TEXT NOT NULL,
    partition INTEGER NOT NULL,
    next_offset BIGINT NOT NULL,
    PRIMARY KEY (topic, partition)
);

CREATE TABLE unreadable (
    id TEXT PRIMARY KEY,
    user_id TEXT,
    session_id TEXT,
    at TIMESTAMPTZ NOT NULL,
    cause TEXT NOT NULL,
    message BYTEA NOT NULL
);

-- Records that are refused: a session's, or with an empty session_id a user's, for ever or up to a time.
CREATE TABLE forgotten (
    user_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    until TIMESTAMPTZ,
    PRIMARY KEY (user_id, session_id)
);

-- The heir's history repeats part of the origin's.
CREATE TABLE heirs (
    user_id TEXT NOT NULL,
    origin TEXT NOT NULL,
    heir TEXT NOT NULL,
    PRIMARY KEY (user_id, origin, heir)
);

CREATE TABLE generations (
    id BIGINT PRIMARY KEY,
    live BOOLEAN NOT NULL,
    paused BOOLEAN NOT NULL,
    parser_version INTEGER NOT NULL
);
CREATE UNIQUE INDEX one_live_generation ON generations (live) WHERE live;

CREATE TABLE cursors (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    position BIGINT NOT NULL,
    PRIMARY KEY (generation, user_id)
);

CREATE TABLE folds (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    stamp BIGINT NOT NULL,
    parser_version INTEGER NOT NULL,
    PRIMARY KEY (generation, user_id, session_id)
);

-- Sessions share preambles. One goes with the last session that had it.
CREATE TABLE preamble_uses (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    preamble_id TEXT NOT NULL,
    PRIMARY KEY (generation, user_id, session_id, preamble_id)
);
CREATE INDEX uses_by_preamble ON preamble_uses (generation, user_id, preamble_id);

CREATE TABLE anchors (
    generation BIGINT NOT NULL,
    digest BIGINT NOT NULL,  -- of the user and the key
    position BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    item_id TEXT NOT NULL,
    thread_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    PRIMARY KEY (generation, digest, position)
);
CREATE INDEX anchors_by_session ON anchors (generation, user_id, session_id);

-- Each <name>_rows table holds every generation, and tombstones. Readers use the view <name>.

CREATE TABLE launches_rows (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    revision BIGINT NOT NULL,
    deleted BOOLEAN NOT NULL,
    host TEXT,
    directory TEXT,
    repository TEXT,
    branch TEXT,
    client TEXT,
    client_version TEXT,
    labels JSONB,
    program TEXT,
    turnlog_version TEXT,
    started_at TIMESTAMPTZ,
    ended_at TIMESTAMPTZ,
    exit_status BIGINT,
    gaps BIGINT,
    PRIMARY KEY (generation, user_id, id)
);
CREATE VIEW launches AS SELECT
    user_id, id, host, directory, repository, branch, client, client_version, labels, program,
    turnlog_version, started_at, ended_at, exit_status, gaps
FROM launches_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE TABLE titles_rows (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    revision BIGINT NOT NULL,
    deleted BOOLEAN NOT NULL,
    session_id TEXT,
    text TEXT,
    PRIMARY KEY (generation, user_id, id)
);
CREATE INDEX titles_by_session ON titles_rows (generation, user_id, session_id);
CREATE VIEW titles AS SELECT
    user_id, id, session_id, text
FROM titles_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE TABLE sessions_rows (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    revision BIGINT NOT NULL,
    deleted BOOLEAN NOT NULL,
    host TEXT,
    directory TEXT,
    repository TEXT,
    branch TEXT,
    client TEXT,
    client_version TEXT,
    labels JSONB,
    launch_id TEXT,
    title TEXT,
    title_id TEXT,
    forked_from TEXT,
    started_at TIMESTAMPTZ,
    last_at TIMESTAMPTZ,
    parser_version BIGINT,
    PRIMARY KEY (generation, user_id, id)
);
CREATE INDEX sessions_by_time ON sessions_rows (generation, last_at);
CREATE VIEW sessions AS SELECT
    user_id, id, host, directory, repository, branch, client, client_version, labels, launch_id,
    forked_from, started_at, last_at, parser_version,
    coalesce(
        (SELECT text FROM titles WHERE titles.user_id = sessions_rows.user_id AND titles.id = title_id), title
    ) AS title,
    (SELECT session_id FROM titles WHERE titles.user_id = sessions_rows.user_id AND titles.id = title_id)
        AS title_session_id
FROM sessions_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE TABLE threads_rows (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    revision BIGINT NOT NULL,
    deleted BOOLEAN NOT NULL,
    session_id TEXT,
    kind TEXT,
    agent_type TEXT,
    parent_thread_id TEXT,
    parent_item_id TEXT,
    started_at TIMESTAMPTZ,
    PRIMARY KEY (generation, user_id, id)
);
CREATE INDEX threads_by_session ON threads_rows (generation, user_id, session_id);
CREATE VIEW threads AS SELECT
    user_id, id, session_id, kind, agent_type, parent_thread_id, parent_item_id, started_at
FROM threads_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE TABLE items_rows (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    revision BIGINT NOT NULL,
    deleted BOOLEAN NOT NULL,
    session_id TEXT,
    thread_id TEXT,
    parent_id TEXT,
    position BIGINT,
    kind TEXT,
    text TEXT,
    call_id TEXT,
    name TEXT,
    tool TEXT,
    skill TEXT,
    is_error BOOLEAN,
    duration_ms BIGINT,
    recovered BOOLEAN,
    size BIGINT,
    model_call_id TEXT,
    record_id TEXT,
    at TIMESTAMPTZ,
    PRIMARY KEY (generation, user_id, id)
);
CREATE INDEX items_by_session ON items_rows (generation, user_id, session_id);
CREATE VIEW items AS SELECT
    user_id, id, session_id, thread_id, parent_id, position, kind, text, call_id, name, tool, skill,
    is_error, duration_ms, recovered, size, model_call_id, record_id, at
FROM items_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE TABLE preambles_rows (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    revision BIGINT NOT NULL,
    deleted BOOLEAN NOT NULL,
    kind TEXT,
    text TEXT,
    PRIMARY KEY (generation, user_id, id)
);
CREATE VIEW preambles AS SELECT
    user_id, id, kind, text
FROM preambles_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE TABLE drift_rows (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    revision BIGINT NOT NULL,
    deleted BOOLEAN NOT NULL,
    session_id TEXT,
    what TEXT,
    count BIGINT,
    PRIMARY KEY (generation, user_id, id)
);
CREATE INDEX drift_by_session ON drift_rows (generation, user_id, session_id);
CREATE VIEW drift AS SELECT
    user_id, id, session_id, what, count
FROM drift_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE TABLE faults_rows (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    revision BIGINT NOT NULL,
    deleted BOOLEAN NOT NULL,
    session_id TEXT,
    record_id TEXT,
    cause TEXT,
    PRIMARY KEY (generation, user_id, id)
);
CREATE VIEW dead_letters AS SELECT
    user_id, id, session_id, record_id, cause
FROM faults_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted
UNION ALL SELECT user_id, id, NULL, NULL, cause FROM unreadable;

CREATE TABLE calls_rows (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    revision BIGINT NOT NULL,
    deleted BOOLEAN NOT NULL,
    host TEXT,
    directory TEXT,
    repository TEXT,
    branch TEXT,
    client TEXT,
    client_version TEXT,
    labels JSONB,
    input_tokens BIGINT,
    output_tokens BIGINT,
    cache_read_tokens BIGINT,
    cache_write_5m_tokens BIGINT,
    cache_write_1h_tokens BIGINT,
    reasoning_tokens BIGINT,
    web_searches BIGINT,
    session_id TEXT,
    thread_id TEXT,
    record_id TEXT,
    response_id TEXT,
    purpose TEXT,
    family TEXT,
    upstream TEXT,
    model TEXT,
    status TEXT,
    http_status BIGINT,
    stop_reason TEXT,
    error TEXT,
    started_at TIMESTAMPTZ,
    duration_ms BIGINT,
    first_token_ms BIGINT,
    usage JSONB,
    steps JSONB,
    service_tier TEXT,
    speed TEXT,
    region TEXT,
    subscription BOOLEAN,
    rate_limits JSONB,
    system_id TEXT,
    tools_id TEXT,
    last_input_id TEXT,
    system_tokens BIGINT,
    tools_tokens BIGINT,
    message_tokens BIGINT,
    provider TEXT,
    cost_usd NUMERIC(30, 10),
    price_version TEXT,
    price_note TEXT,
    PRIMARY KEY (generation, user_id, id)
);
CREATE INDEX calls_by_session ON calls_rows (generation, user_id, session_id);
CREATE INDEX calls_by_time ON calls_rows (generation, started_at);
CREATE VIEW calls AS SELECT
    user_id, id, host, directory, repository, branch, client, client_version, labels, input_tokens,
    output_tokens, cache_read_tokens, cache_write_5m_tokens, cache_write_1h_tokens,
    reasoning_tokens, web_searches, session_id, thread_id, record_id, response_id, purpose, family,
    upstream, model, status, http_status, stop_reason, error, started_at, duration_ms,
    first_token_ms, usage, steps, service_tier, speed, region, subscription, rate_limits, system_id,
    tools_id, last_input_id, system_tokens, tools_tokens, message_tokens, provider, cost_usd,
    price_version, price_note
FROM calls_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;
