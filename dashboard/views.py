"""Each view returns plain data. It is shown at /NAME by the template NAME, and at /api/NAME as JSON."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial

from ..sinks import queries
from ..sinks.database import Unavailable
from ..sinks.queries import Filter, Row, lookups
from ..sinks.queries import fleet as machines
from ..sinks.queries import limits as quotas
from ..sinks.queries.raw import raw_record
from ..sinks.queries.session import context_of
from ..topics import liveness
from ..topics.errors import UserError
from .ask import PAGE_ROWS, Ask

URGENCY = ("waiting", "compacting", "running", "idle")
MOST_LIVE = 500
READING_LASTS = timedelta(days=7)  # the longest window of a rate limit


def usage(ask: Ask) -> Row:
    by = ask.query.get("by", "model")
    rows = ask.reader.totals(by, queries.usage(ask.db, by, ask.only))
    charted = "model" if by == "session" else by  # too many to tell apart
    days = ask.reader.totals(charted, queries.usage_by_day(ask.db, charted, ask.only))
    return {"by": by, "zone": str(ask.zone), "total": queries.total(rows), "rows": rows, "days": days}


def cache(ask: Ask) -> Row:
    misses = queries.cache_misses(ask.db, ask.only, ask.site.loss)
    return {"causes": queries.miss_totals(misses)} | ask.paged("misses", misses[ask.offset :])


def sessions(ask: Ask) -> Row:
    recent = ask.only._replace(since=ask.now - liveness.SILENCE, until=None)
    heard = queries.sessions(ask.db, recent, MOST_LIVE) if ask.page == 1 else []
    live = [row for row in heard if row["state"] not in liveness.OVER]
    live.sort(key=lambda row: (URGENCY.index(row["state"]), row["user"], row["started_at"]))
    page = ask.paged("sessions", queries.sessions(ask.db, ask.only, PAGE_ROWS + 1, ask.offset))
    listed = partial(ask.reader.listed, "titles")
    return page | {"live": listed(live), "sessions": listed(page["sessions"])}


def session(ask: Ask) -> Row:
    user, name = ask.needed("user"), ask.needed("id")

    def load() -> Row | None:
        try:
            return queries.find_session(ask.db, name, Filter(user_ids=[user], people=ask.people))
        except Unavailable:
            raise
        except UserError:
            return None

    return queries.timeline(ask.db, ask.reader.opened(user, "session", load))


def _row(ask: Ask, table: str, what: str) -> Row:
    user, row_id = ask.needed("user"), ask.needed("id")
    return ask.reader.opened(user, what, lambda: lookups.row_of(ask.db, table, user, row_id))


def item(ask: Ask) -> Row:
    return {"item": _row(ask, "items", "item")}


def call(ask: Ask) -> Row:
    row = _row(ask, "calls", "call")
    has_parts = row["message_tokens"] is not None
    return {"call": row, "context": context_of(ask.db, row) if has_parts else []}


def raw(ask: Ask) -> Row:
    user, record_id = ask.needed("user"), ask.needed("id")
    return ask.reader.opened(user, "record", lambda: raw_record(ask.db, user, record_id))


def search(ask: Ask) -> Row:
    text = ask.query.get("q", "")

    def find(only: Filter) -> list[Row]:
        hits = queries.search(ask.db, text, only, ask.offset + PAGE_ROWS + 1) if text.strip() else []
        return hits[ask.offset :]

    return {"q": text} | _found(ask, "search", "hits", find)


def prompts(ask: Ask) -> Row:
    kind = ask.one_of("kind", ("system", "tools"))

    def find(only: Filter) -> list[Row]:
        return queries.prompts(ask.db, only, kind, ask.offset + PAGE_ROWS + 1)[ask.offset :]

    return {"kind": kind} | _found(ask, "prompts", "prompts", find)


def _found(ask: Ask, what: str, name: str, find: Callable[[Filter], list[Row]]) -> Row:
    """The row beyond the page is not shown, so it is not logged."""
    page: Row = {}

    def shown(only: Filter) -> list[Row]:
        page.update(ask.paged(name, find(only)))
        return page[name]

    rows = ask.reader.found(ask.only, what, shown)
    return page | {name: rows}


def prompt(ask: Ask) -> Row:
    row = _row(ask, "preambles", "prompt")
    return {"prompt": row, "sections": queries.prompt_sections(row)}


def diff(ask: Ask) -> Row:
    """Each side is a version's id, a colon and its user."""

    def side(name: str) -> Row:
        row_id, _, user = ask.needed(name).partition(":")
        return ask.reader.opened(user, "prompt", lambda: lookups.row_of(ask.db, "preambles", user, row_id))

    old, new = side("old"), side("new")
    return {"old": old, "new": new, "changes": queries.prompt_diff(old, new)}


def limits(ask: Ask) -> Row:
    recent = ask.only._replace(since=ask.now - READING_LASTS, until=None)
    return {"readings": quotas.rate_limits(ask.db, recent), "throttled": quotas.throttled(ask.db, ask.only)}


def fleet(ask: Ask) -> Row:
    rows = machines.fleet(ask.db, ask.only)
    sums = {name: sum(row[name] or 0 for row in rows) for name in ("gaps", "drift", "dead_letters")}
    page = ask.paged("machines", rows[ask.offset :])
    shown = ask.reader.listed("drift", page["machines"])
    return page | {"machines": shown, "total": sums | {"machines": len(rows)}, "backlog": ask.site.backlog()}


def reads(ask: Ask) -> Row:
    return ask.paged("reads", ask.reader.reads(ask.only, PAGE_ROWS + 1, ask.offset))


LISTS = (usage, cache, sessions, search, prompts, limits, fleet, reads)
DETAILS = (session, item, call, raw, prompt, diff)
VIEWS: dict[str, Callable[[Ask], Row]] = {view.__name__: view for view in (*LISTS, *DETAILS)}
