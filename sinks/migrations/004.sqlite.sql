-- A semicolon at the end of a line ends a statement. The search index is made at the first search.

CREATE VIEW changed_sessions AS SELECT generation, user_id, session_id FROM unsummed;
CREATE TRIGGER note_change INSTEAD OF INSERT ON changed_sessions
WHEN new.session_id IS NOT NULL AND NOT EXISTS (
    SELECT 1 FROM unsummed
    WHERE generation = new.generation AND user_id = new.user_id AND session_id = new.session_id AND facet = 'all'
) BEGIN INSERT INTO unsummed VALUES (new.generation, new.user_id, new.session_id, 'all'); END;

CREATE TRIGGER call_added AFTER INSERT ON calls_rows
BEGIN INSERT INTO changed_sessions VALUES (new.generation, new.user_id, new.session_id); END;
CREATE TRIGGER call_changed AFTER UPDATE ON calls_rows
BEGIN INSERT INTO changed_sessions
    VALUES (old.generation, old.user_id, old.session_id), (new.generation, new.user_id, new.session_id); END;

CREATE TRIGGER item_added AFTER INSERT ON items_rows
WHEN new.kind IN ('prompt', 'tool_call', 'server_tool') OR new.skill IS NOT NULL
BEGIN INSERT INTO changed_sessions VALUES (new.generation, new.user_id, new.session_id); END;
CREATE TRIGGER item_changed AFTER UPDATE ON items_rows
BEGIN INSERT INTO changed_sessions
    VALUES (old.generation, old.user_id, old.session_id), (new.generation, new.user_id, new.session_id); END;
