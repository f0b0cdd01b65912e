"""The questions that commands and the dashboard ask, on either database. Rows are plain dicts."""

from .amounts import total
from .cache import CAUSES, cache_misses, miss_totals
from .filters import Filter, Row, zone_named
from .fulltext import search
from .people import People, Person, load_people
from .prompts import find_prompt, prompt_diff, prompt_sections, prompts
from .session import EXPORT_ORDER, context, export, find_session, session_rows, sessions
from .spend import GROUPS, usage, usage_by_day
from .steps import timeline

__all__ = [
    "CAUSES",
    "EXPORT_ORDER",
    "GROUPS",
    "Filter",
    "People",
    "Person",
    "Row",
    "cache_misses",
    "context",
    "export",
    "find_prompt",
    "find_session",
    "load_people",
    "miss_totals",
    "prompt_diff",
    "prompt_sections",
    "prompts",
    "search",
    "session_rows",
    "sessions",
    "timeline",
    "total",
    "usage",
    "usage_by_day",
    "zone_named",
]
