"""The SQL that derives facts from calls. `chosen` is a query for rows of `calls`."""

from ..database import Database
from .amounts import OF_A_CALL
from .days import QUARTER_S

KEYS = """user_id, session_id, quarter, model, repository, branch, client, client_version, purpose, labels,
    system_id, tools_id, part"""
MISS = "user_id, session_id, id, started_at, previous_id, lost_tokens, long_lived"
TOOL_SEPARATOR = "\x1f"

_ITEMS = """(SELECT DISTINCT user_id AS owner, session_id AS session FROM c) s CROSS JOIN items
    WHERE user_id = owner AND session_id = session"""
# A skill is in force from its loading until its thread's next prompt or skill.
# DISTINCT makes SQLite drop the prompts before the join, and not for each call.
_SKILLS = f"""LEFT JOIN (SELECT DISTINCT * FROM (
        SELECT owner, thread_id AS thread, skill AS part, at AS loaded, lead(at) OVER (
            PARTITION BY owner, thread_id ORDER BY at, skill IS NOT NULL, position) AS left_at
        FROM {_ITEMS} AND (skill IS NOT NULL OR kind = 'prompt')
    ) marks WHERE part IS NOT NULL) p ON owner = user_id AND thread = thread_id
        AND started_at >= loaded AND (left_at IS NULL OR started_at < left_at)"""
_TOOLS = f"""LEFT JOIN (
        SELECT owner, model_call_id, {{join}}(tool, '{TOOL_SEPARATOR}') AS part
        FROM {_ITEMS} AND tool IS NOT NULL AND kind IN ('tool_call', 'server_tool') GROUP BY 1, 2
    ) p ON owner = user_id AND model_call_id = id"""
PARTS = {"plain": "CROSS JOIN (SELECT CAST(NULL AS TEXT) AS part) p", "skill": _SKILLS, "tool": _TOOLS}


def spending(db: Database, chosen: str, facet: str) -> str:
    """For each call: KEYS, its time and its amounts. By facet, `part` is its skill or its tools."""
    amounts = ", ".join(f"{value} AS {name}" for name, value in OF_A_CALL.items())
    keys = KEYS.replace("quarter", f"{db.seconds('started_at')} / {QUARTER_S} AS quarter")
    return f"""WITH c AS NOT MATERIALIZED ({chosen})
        SELECT {keys}, started_at AS first_at, started_at AS last_at, {amounts}
        FROM c {PARTS[facet].format(join=db.JOIN_TEXTS)}"""


LEAST_LOSS = 1024  # tokens. Providers cache no less
LEAST_SHARE = 10  # a miss loses at least a tenth of what it could have read


def missing(chosen: str) -> str:
    """The calls that read less from the cache than the one before them in their thread had left there.

    `chosen` must hold whole sessions. Only Anthropic reports what it writes to the cache. Elsewhere the
    whole input counts, if the provider is known to cache or has done so in the thread.
    """
    written = "cache_write_5m_tokens + cache_write_1h_tokens"
    return f"""SELECT {MISS} FROM (
        SELECT *, CASE WHEN whole < cached THEN whole ELSE cached END - hit AS lost_tokens FROM (
            SELECT user_id, session_id, id, started_at, whole, hit, lag(id) OVER thread AS previous_id,
                lag(CASE WHEN family = 'anthropic' THEN whole - input_tokens ELSE whole END)
                    OVER thread AS cached,
                max(cache_write_1h_tokens) OVER thread > 0 AS long_lived,
                max(hit) OVER thread > 0 OR family = 'anthropic' OR provider = 'openai' AS caches
            FROM (
                SELECT *, cache_read_tokens AS hit, input_tokens + cache_read_tokens + {written} AS whole
                FROM ({chosen}) c WHERE purpose IN ('turn', 'compaction') AND thread_id IS NOT NULL
            ) c WHERE whole > 0 WINDOW thread AS (PARTITION BY user_id, thread_id ORDER BY started_at, id)
        ) c WHERE caches
    ) c WHERE lost_tokens >= {LEAST_LOSS} AND lost_tokens * {LEAST_SHARE} >= lost_tokens + hit"""
