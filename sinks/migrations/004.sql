-- What reports would otherwise work out from every call, summed for each session. No text is in it.

-- Sessions whose sums below are missing or out of date. Readers use their calls instead.
-- Triggers fill it. It has no key, so that two writers never wait for each other.
CREATE TABLE unsummed (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    facet TEXT NOT NULL  -- or `all`
);
CREATE INDEX unsummed_by_session ON unsummed (generation, user_id, session_id);
INSERT INTO unsummed SELECT DISTINCT generation, user_id, session_id, 'all' FROM calls_rows WHERE NOT deleted;

-- Each call is counted once in each facet: plain, with its skill as the part, and with its tools.
CREATE TABLE summed_calls (
    generation BIGINT NOT NULL,
    facet TEXT NOT NULL,
    user_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    quarter BIGINT NOT NULL,  -- of an hour, since 1970
    model TEXT,
    repository TEXT,
    branch TEXT,
    client TEXT,
    client_version TEXT,
    purpose TEXT,
    labels JSONB,
    system_id TEXT,
    tools_id TEXT,
    part TEXT,
    first_at TIMESTAMPTZ,
    last_at TIMESTAMPTZ,
    calls BIGINT,
    input_tokens BIGINT,
    output_tokens BIGINT,
    cache_read_tokens BIGINT,
    cache_write_tokens BIGINT,
    cost_usd BIGINT,  -- in units of 1e-10
    notional_usd BIGINT,
    unpriced_calls BIGINT,
    transcript_calls BIGINT
);
CREATE INDEX summed_by_session ON summed_calls (generation, user_id, session_id, facet);
CREATE INDEX summed_by_time ON summed_calls (generation, facet, quarter);

CREATE TABLE summed_misses (
    generation BIGINT NOT NULL,
    user_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    id TEXT NOT NULL,
    started_at TIMESTAMPTZ NOT NULL,
    previous_id TEXT NOT NULL,
    lost_tokens BIGINT NOT NULL,
    long_lived BOOLEAN NOT NULL
);
CREATE INDEX misses_by_session ON summed_misses (generation, user_id, session_id);

CREATE INDEX summaries_by_thread ON items_rows (generation, user_id, thread_id, at) WHERE kind = 'summary';

-- One for each budget and period that was reached. The message goes once it is delivered.
CREATE TABLE alerts (
    id TEXT PRIMARY KEY,
    message TEXT,
    attempts INTEGER NOT NULL,
    due_at TIMESTAMPTZ NOT NULL,
    sent_at TIMESTAMPTZ,
    trouble TEXT
);
