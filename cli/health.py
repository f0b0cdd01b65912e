"""`turnlog status` and `turnlog dead`, and the readings that `turnlog doctor` shares with them."""

import asyncio
from argparse import Namespace
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from ..proxy_edge.health import laptop_status
from ..sinks import generations, queries
from ..sinks.cxdb import cursors, pending
from ..sinks.database import Database
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import output
from .access import changing_tables, enqueue, hand_on, order, tables, update_cxdb
from .output import plural

if TYPE_CHECKING:
    from ..topics.kafka import Inspector

T = TypeVar("T")

BROKER_TIMEOUT_S = 10
DRIFT_SHOWN = 10


def status(settings: Settings, args: Namespace) -> int:
    """Fails if a part that is configured cannot be read. It reports the others all the same."""
    facts: dict[str, Any] = dict.fromkeys(
        ("consumer_lag", "recorded_gaps", "dead_letters", "drift", "unfolded")
    )
    problems = []
    if settings.database_url or not settings.kafka:
        try:
            with tables(settings) as db:
                facts |= of_tables(db)
                facts |= of_cxdb(settings, db)
        except UserError as error:
            problems.append(str(error))
    if settings.kafka:
        try:
            if settings.invitation:  # it may see no more than that the raw topic is there
                ask_broker(settings, lambda broker: broker.spans("raw"))
            else:
                facts["consumer_lag"] = ask_broker(settings, lambda broker: broker.lag())
        except UserError as error:
            problems.append(str(error))
    facts = laptop_status(settings) | facts
    facts["problems"] += problems
    output.json_lines([facts]) if args.json else output.lines(_described(facts))
    return int(bool(facts["problems"]))


def ask_broker(settings: Settings, question: Callable[["Inspector"], Awaitable[T]]) -> T:
    from ..topics import kafka

    async def asking() -> T:
        async with kafka.inspecting(settings) as broker:
            return await question(broker)

    try:
        return asyncio.run(asyncio.wait_for(asking(), BROKER_TIMEOUT_S))
    except TimeoutError:
        raise UserError(f"Kafka at {settings.kafka} does not answer") from None


def of_tables(db: Database) -> dict[str, Any]:
    def number(query: str) -> int:
        return int(db.rows(query)[0]["n"] or 0)

    drift = db.rows("SELECT what, sum(count) AS n FROM drift GROUP BY 1 ORDER BY 2 DESC, 1")
    live, *others = generations.listed(db)
    behind: Counter[int] = Counter()
    for lag in generations.lags(db):
        behind[lag.generation.id] += lag.records
    replay = None
    for other in others:
        state = "paused" if other.paused else "running" if behind[other.id] else "complete"
        replay = {"state": "promoted" if other.id < live.id else state, "records_left": behind[other.id]}
    rejected = db.rows("SELECT * FROM rejections ORDER BY last_at DESC")
    return {
        "rejected": {
            f"{row['invitation'] or 'unknown'} ({row['cause']})": row["messages"] for row in rejected
        },
        "recorded_gaps": number("SELECT sum(gaps) AS n FROM launches"),
        "dead_letters": number("SELECT count(*) AS n FROM dead_letters"),
        "drift": {row["what"]: int(row["n"]) for row in drift},
        "unfolded": behind[live.id],
        "replay": replay,
    }


def of_cxdb(settings: Settings, db: Database) -> dict[str, Any]:
    if settings.cxdb_url:
        from ..sinks.cxdb.client import Client

        # It raises for a bad setting, which a follower has nowhere to report.
        Client(settings.cxdb_url, settings.cxdb_token).close()
    if server := cursors.server(db):
        return {"cxdb": {"url": server.url, "backlog": pending.backlog(db), "trouble": server.trouble}}
    if settings.cxdb_url:
        backlog = db.rows("SELECT count(*) AS n FROM sessions")[0]["n"]
        return {"cxdb": {"url": None, "backlog": backlog, "trouble": "the sink has not run yet"}}
    return {}


def pairs(counts: dict[str, int]) -> str:
    shown = [f"{name}: {count:,}" for name, count in list(counts.items())[:DRIFT_SHOWN]]
    return ", ".join(shown + ["..."] * (len(counts) > DRIFT_SHOWN)) or "none"


def spool_described(facts: dict[str, Any]) -> str:
    depth, age = facts["spool_messages"], facts["spool_oldest_age_s"]
    fill = f"{(facts['spool_bytes'] or 0) / 2**20:,.1f} of {facts['spool_cap_bytes'] // 2**20:,} MiB"
    return (
        ("unknown" if depth is None else f"{plural(depth, 'message')}, {fill}")
        + (f", the oldest {age:,.0f} s old" if age else "")
        + ", shipping in the background" * facts["shipper_running"]
    )


def _described(facts: dict[str, Any]) -> Iterator[str]:
    def known(name: str, text: Any) -> str:
        return "unknown" if facts[name] is None else text(facts[name])

    replay, cxdb = facts.get("replay"), facts.get("cxdb")
    lines = {
        "Mode": facts["mode"],
        "Capture": "paused" if facts["paused"] else "usage only" if facts["usage_only"] else "on",
        "Spool": spool_described(facts),
        "Other spool": facts["other_mode_messages"]
        and f"{facts['other_mode_messages']:,} wait for the other mode",
        "Consumer lag": facts["mode"] == "team" and known("consumer_lag", pairs),
        "Gaps": f"{facts['gaps']:,} here lately, {known('recorded_gaps', '{:,}'.format)} in the tables",
        "Dead letters": known("dead_letters", "{:,}".format),
        "Rejected": facts.get("rejected") and pairs(facts["rejected"]),
        "CXDB": cxdb
        and "; ".join(filter(None, (f"behind on {plural(cxdb['backlog'], 'session')}", cxdb["trouble"]))),
        "Drift": known("drift", pairs),
        "Waiting": facts["unfolded"]
        and f"{plural(facts['unfolded'], 'record')}, for a newer release to read them",
        "Replay": replay and f"{replay['state']}, {plural(replay['records_left'], 'record')} left",
    }
    yield from (f"{name:14}{text}" for name, text in lines.items() if text)
    yield from (f"{'Problem':14}{problem}" for problem in facts["problems"])


def dead(settings: Settings, args: Namespace) -> None:
    with (changing_tables if args.action else tables)(settings) as db:
        letters = list(queries.export(db, "dead_letters", args.user))
        if args.ids:
            if unknown := set(args.ids) - {letter["id"] for letter in letters}:
                raise UserError(f"no dead letter has the id {min(unknown)!r}")
            letters = [letter for letter in letters if letter["id"] in args.ids]
        if args.action:
            return _retry(settings, db, letters)
    if args.json:
        return output.json_lines(letters)
    cells = [[each[name] for name in ("id", "user_id", "session_id", "cause")] for each in letters]
    return output.lines(
        output.table(("ID", "USER", "SESSION", "CAUSE"), cells, range(0)) if cells else ["No dead letters."]
    )


def _retry(settings: Settings, db: Database, letters: list[queries.Row]) -> None:
    from ..topics.records import Retry

    sessions = sorted({(each["user_id"], each["session_id"]) for each in letters if each["session_id"]})
    enqueue(settings, [(user, order(Retry(), user, session)) for user, session in sessions])
    for letter in letters:
        with db.transaction():  # it stays listed unless it is spooled, and comes back if it fails again
            taken = db.rows("DELETE FROM unreadable WHERE id = ? RETURNING user_id, message", [letter["id"]])
            enqueue(settings, [(row["user_id"] or "", [row["message"]]) for row in taken])
    hand_on(settings)
    update_cxdb(settings)
    output.lines(
        [f"Sent {plural(len(letters), 'dead letter')} through again. `turnlog dead` lists those that remain."]
    )
