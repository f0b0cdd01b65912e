-- The CXDB sink. Its tables hold ids and digests, and no text of a conversation.

-- Sessions whose rows have changed, noted in the transaction that changed them.
CREATE TABLE cxdb_pending (
    user_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    since BIGINT,  -- the lowest revision that is written, and that no pass has taken
    taken BIGINT,  -- the same for the pass that is under way, or that was cut short
    recheck_at TIMESTAMPTZ,
    PRIMARY KEY (user_id, session_id)
);

CREATE TABLE cxdb_server (id INTEGER PRIMARY KEY, url TEXT NOT NULL, trouble TEXT);

CREATE TABLE cxdb_contexts (
    user_id TEXT NOT NULL,
    thread_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    context_id BIGINT NOT NULL,
    root_id BIGINT NOT NULL,
    PRIMARY KEY (user_id, thread_id)
);
CREATE INDEX cxdb_contexts_by_session ON cxdb_contexts (user_id, session_id);

-- A context's visible history. Mapping can resume after a turn that has the last three columns.
CREATE TABLE cxdb_turns (
    user_id TEXT NOT NULL,
    thread_id TEXT NOT NULL,
    depth BIGINT NOT NULL,
    turn_id BIGINT NOT NULL,
    item_id TEXT NOT NULL,
    record_id TEXT,
    refusal TEXT,  -- why a notice stands in for the item
    position BIGINT,
    reached TIMESTAMPTZ,
    asked BIGINT,
    PRIMARY KEY (user_id, thread_id, depth)
);
CREATE INDEX cxdb_refusals ON cxdb_turns (user_id) WHERE refusal IS NOT NULL;

-- The launches that a session ran in. The end of each is a turn.
CREATE TABLE cxdb_launches (
    user_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    launch_id TEXT NOT NULL,
    PRIMARY KEY (user_id, session_id, launch_id)
);
CREATE INDEX cxdb_sessions_by_launch ON cxdb_launches (user_id, launch_id);

-- So that a pass reads only what is new.
DROP INDEX items_by_session;
CREATE INDEX items_by_session ON items_rows (generation, user_id, session_id, revision);
CREATE INDEX items_by_thread ON items_rows (generation, user_id, thread_id, position);
DROP INDEX calls_by_session;
CREATE INDEX calls_by_session ON calls_rows (generation, user_id, session_id, revision);
CREATE INDEX calls_by_thread ON calls_rows (generation, user_id, thread_id, started_at);

DROP VIEW dead_letters;
CREATE VIEW dead_letters AS SELECT
    user_id, id, session_id, record_id, cause
FROM faults_rows WHERE generation = (SELECT id FROM generations WHERE live) AND NOT deleted
UNION ALL SELECT user_id, id, NULL, NULL, cause FROM unreadable
UNION ALL SELECT user_id, thread_id || '-' || CAST(depth AS TEXT), session_id, record_id, refusal
FROM cxdb_turns JOIN cxdb_contexts USING (user_id, thread_id) WHERE refusal IS NOT NULL;
