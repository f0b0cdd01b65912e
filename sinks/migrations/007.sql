-- For readers outside turnlog.

-- One row. `id` tells this database from any other, and is the same in its replicas and backups.
CREATE TABLE identity (id TEXT NOT NULL, last_discarded BIGINT NOT NULL);
INSERT INTO identity VALUES (CAST(random() AS TEXT), 0);

-- The views without conversation text. Each column is named, so that a new one stays out until it is added.
-- They read the tables, so that a migration can replace the other views and leave these and their grants.

CREATE VIEW analyst_launches AS SELECT
    user_id, id, host, directory, repository, branch, client, client_version, labels, program,
    turnlog_version, started_at, ended_at, exit_status, gaps
FROM launches_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE VIEW analyst_sessions AS SELECT
    user_id, id, host, directory, repository, branch, client, client_version, labels, launch_id,
    forked_from, started_at, last_at, parser_version,
    (SELECT t.session_id FROM titles_rows t WHERE t.generation = s.generation AND t.user_id = s.user_id
        AND t.id = s.title_id AND NOT t.deleted) AS title_session_id,
    sources, originator, surface,
    coalesce(
        (SELECT 'ended' FROM launches_rows l WHERE l.generation = s.generation AND l.user_id = s.user_id
            AND l.id = s.state_launch_id AND l.ended_at IS NOT NULL),
        state
    ) AS state,
    state_at, live_subagents, archived
FROM sessions_rows s WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

-- A model chooses the names of agent types, tools and skills. One that is not a single word is withheld.
CREATE VIEW analyst_threads AS SELECT
    user_id, id, session_id, kind,
    CASE WHEN substr(replace(agent_type, ' ', ''), 1, 64) = agent_type THEN agent_type END AS agent_type,
    parent_thread_id, parent_item_id, started_at
FROM threads_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE VIEW analyst_items AS SELECT
    user_id, id, session_id, thread_id, parent_id, position, kind, call_id,
    CASE WHEN substr(replace(name, ' ', ''), 1, 128) = name THEN name END AS name,
    CASE WHEN substr(replace(tool, ' ', ''), 1, 128) = tool THEN tool END AS tool,
    CASE WHEN substr(replace(skill, ' ', ''), 1, 64) = skill THEN skill END AS skill,
    is_error, duration_ms, recovered, size, model_call_id, record_id, at, source
FROM items_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE VIEW analyst_calls AS SELECT
    user_id, id, host, directory, repository, branch, client, client_version, labels, input_tokens,
    output_tokens, cache_read_tokens, cache_write_5m_tokens, cache_write_1h_tokens,
    reasoning_tokens, web_searches, session_id, thread_id, record_id, response_id, purpose, family,
    upstream, model, status, http_status, stop_reason, started_at, duration_ms, first_token_ms, steps,
    service_tier, speed, region, subscription, system_id, tools_id, last_input_id, system_tokens,
    tools_tokens, message_tokens, provider, cost_usd, price_version, price_note, source
FROM calls_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;

CREATE VIEW analyst_events AS SELECT
    user_id, id, session_id, thread_id, source, type, at
FROM events_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted;
