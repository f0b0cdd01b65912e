-- A semicolon at the end of a line ends a statement.

CREATE FUNCTION note_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO unsummed SELECT DISTINCT new.generation, new.user_id, changed, 'all'
    FROM (VALUES (new.session_id), (old.session_id)) sessions (changed)
    WHERE changed IS NOT NULL AND NOT EXISTS (
        SELECT 1 FROM unsummed
        WHERE generation = new.generation AND user_id = new.user_id AND session_id = changed AND facet = 'all'
    ); RETURN NULL; END $$;

CREATE TRIGGER call_changed AFTER INSERT OR UPDATE ON calls_rows FOR EACH ROW EXECUTE FUNCTION note_change();
CREATE TRIGGER item_added AFTER INSERT ON items_rows FOR EACH ROW
WHEN (new.kind IN ('prompt', 'tool_call', 'server_tool') OR new.skill IS NOT NULL) EXECUTE FUNCTION note_change();
CREATE TRIGGER item_changed AFTER UPDATE ON items_rows FOR EACH ROW EXECUTE FUNCTION note_change();

-- The words of sinks/queries/fulltext.py. A tsvector is limited, so every search reads the huge items.
CREATE FUNCTION search_words(body TEXT) RETURNS tsvector LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT to_tsvector('simple', CASE WHEN octet_length(body) > 100000 THEN 'turnloghugeitem' ELSE regexp_replace(
        CASE WHEN strpos(body, E'\\') = 0 THEN body
            ELSE body || ' ' || replace(replace(body, E'\\n', ' '), E'\\t', ' ') END,
        E'[^0-9A-Za-z\\u00c0-\\u00d6\\u00d8-\\u00f6\\u00f8-\\u01ba\\u0388-\\u03ce\\u0400-\\u0481\\u048a-\\u052f\\u1e00-\\u1eff]+',
        ' ', 'g') END)
$$;
CREATE INDEX items_by_words ON items_rows USING gin (search_words(text));
CREATE INDEX items_by_time ON items_rows (generation, at);
