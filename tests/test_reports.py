"""Usage, sessions and timelines, on both databases."""

import asyncio
import random
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from dialects import ask, replayed, result, user
from fake_provider import Reply, ToolCall
from reporting import KINDS, NOON, call, item, run, session, store_of
from tape import USER, Tape, fold

from turnlog.agents.reporting import Reporting
from turnlog.sinks import folds, generations, queries
from turnlog.sinks.queries import Filter, sums
from turnlog.sinks.queries.limits import rate_limits
from turnlog.topics.errors import UserError
from turnlog.topics.rows import Tombstone
from turnlog.topics.settings import Settings

PEOPLE = """["ada@example.com"]
aliases = ["ada", "adá"]
sign_in = ["Ada@corp.example", "Subject-1"]
team = "payments"
admin = true

[bob]
team = "search"
"""
MINUTE = timedelta(minutes=1)


@pytest.fixture(params=KINDS)
def store(request, tmp_path):
    with store_of(request, tmp_path) as store:
        yield store


def costs(store, group, *words):
    return {row[group]: row["cost_usd"] for row in store("usage", "--by", group, "--json", *words).rows}


def test_people_labels_and_filters(store):
    (store.home / "people.toml").write_text(PEOPLE, "utf-8")
    place = {"repository": "shop", "branch": "main", "client": "codex", "labels": {"a.b": "1", "job": "é"}}
    store.write(
        call("1", user_id="ada@example.com", model="big", **place),
        session(user_id="ada@example.com", **place),
        call("2", user_id="adá", labels={"job": "ci"}),
        call("4", user_id="bob"),
        session(user_id="bob"),
        call("8", user_id="eve"),
    )
    assert costs(store, "user") == {"eve": 8, "bob": 4, "ada@example.com": 3}
    assert costs(store, "team") == {None: 8, "search": 4, "payments": 3}
    assert costs(store, "label") == {None: 12, "job=ci": 2, "a.b=1,job=é": 1}
    assert costs(store, "label:job") == {None: 12, "ci": 2, "é": 1}
    for words in ("user ada", "team payments", "label job"):
        assert costs(store, "day", *f"--{words}".split()) == {"2026-06-01": 3}
    for words in (
        "repository shop",
        "branch main",
        "client codex",
        "model big",
        "label a.b=1",
        "label job=é",
    ):
        assert costs(store, "day", *f"--{words}".split()) == {"2026-06-01": 1}
        (found,) = store("sessions", "--json", *f"--{words}".split()).rows
        assert (found["user"], found["team"]) == ("ada@example.com", "payments")
    assert store("usage", "--user", "bob", "--team", "payments").lines == [
        "Nothing recorded here fits those filters."
    ]
    assert store("usage", "--team", "sales").refuses("no team 'sales'; the teams are payments, search")
    assert store("sessions", "--tz", "Mars/Olympus").refuses("is not a time zone")
    assert queries.sessions(store.db, Filter(user_ids=()), 9) == []
    assert store("show", "--user", "ada").lines[-1] == "Total $1.0000 for 1 call"
    assert store("show", "nothing").refuses("no session id begins with 'nothing'")


def people_in(tmp_path, data):
    (tmp_path / "people.toml").write_bytes(data)
    return queries.load_people(Settings({"TURNLOG_HOME": str(tmp_path)}))


@pytest.mark.parametrize("saved", [PEOPLE, "\ufeff" + PEOPLE.replace("\n", "\r\n"), PEOPLE.strip()])
def test_sign_in_leads_to_one_person(tmp_path, saved):
    people = people_in(tmp_path, saved.encode())
    ada = people.signed_in("ada@CORP.example")
    assert ada == people.signed_in("Subject-1") == people.person("adá")
    assert (ada.user_ids, ada.team, ada.admin) == (("ada@example.com", "ada", "adá"), "payments", True)
    assert people.signed_in("bob").team == "search"
    assert people.signed_in("subject-1")[1:4] == (("subject-1",), None, False)
    assert people.signed_in("ada")[1:4] == ((), None, False)  # an alias is not one of her identities
    assert people.signed_in("Ada@Example.com").user_ids == ()


def test_an_address_signs_in_however_its_provider_capitalizes_it(tmp_path):
    people = people_in(tmp_path, b'["cy@example.com"]\nadmin = true')
    assert people.signed_in("Cy@Example.com") == people.person("cy@example.com")
    assert people.signed_in("Di@Example.com").user_ids == ("Di@Example.com", "di@example.com")
    assert people.signed_in("Subject").user_ids == ("Subject",)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_rate_limits_read_only_the_latest_sessions_calls(store):
    def steps():
        counted = []
        store.db._db.set_progress_handler(lambda: counted.append(1), 10)
        [reading] = rate_limits(store.db, Filter())
        assert (reading["at"], reading["windows"][0]["used"]) == (NOON + MINUTE, 0.1)
        return len(counted)

    said = [call(at=NOON + n * MINUTE, rate_limits={"x-codex-primary-used-percent": f"{n}0"}) for n in (1, 0)]
    store.write(session(), *said, call(at=NOON + 2 * MINUTE))
    alone = steps()
    store.write(*(call(session_id="other") for _ in range(200)))
    assert steps() <= alone + 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PEOPLE.encode("utf-16"), "as TOML in UTF-8"),
        (PEOPLE.encode() + b'aliases = ["ada"]', "'ada' belongs to both 'ada@example.com' and 'bob'"),
        (PEOPLE.encode() + b'sign_in = ["ADA@corp.example"]', "belongs to both"),
        (b"[ada.lovelace]", "put a name with dots in quotes"),
        (b'[ada]\nadmin = "no"', "admin of 'ada' must be true or false"),
        (b"[ada]\naliases = [1]", "must hold quoted names"),
        (b'team = "a"', "must be a table"),
    ],
)
def test_a_wrong_mapping_is_explained(tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        people_in(tmp_path, data)


def test_a_mapping_that_is_named_must_exist(tmp_path):
    assert run("usage", TURNLOG_HOME=str(tmp_path), TURNLOG_PEOPLE="staff.toml").refuses("staff.toml")


def test_days_follow_the_zone_across_its_changes(store):
    changes = [(2026, 3, 7), (2026, 4, 3), (2026, 9, 5), (2026, 10, 2), (2026, 10, 31)]
    times = [datetime(*day, tzinfo=UTC) + 15 * n * MINUTE for day in changes for n in range(0, 300, 3)]
    times += [at - timedelta(microseconds=1) for at in times[::2]]
    times += [at + 15 * MINUTE for at in times]
    store.write(*(call(at=at) for at in times))
    for name in ("America/New_York", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu", "UTC"):
        days = Counter(at.astimezone(ZoneInfo(name)).date().isoformat() for at in times)
        assert costs(store, "day", "--tz", name) == days, name
        one = costs(store, "day", "--tz", name, "--since", "2026-03-08", "--until", "2026-03-09")
        assert one == {"2026-03-08": days["2026-03-08"]}
    assert store("usage", TURNLOG_TIME_ZONE="Asia/Kolkata").lines[0].startswith("DAY (Asia/Kolkata)")
    assert costs(store, "user", "--since", "0001-01-01", "--until", "9999-12-31") == {USER: len(times)}


def test_tools_share_a_call_and_a_skill_lasts_until_the_next_prompt(store):
    tape, marks = Tape(), {"session-id": "s"}
    history = [user("Review.")]
    for names in (["Skill"], ["Bash", "Read", "Read"], []):
        reply = Reply("On it.", [ToolCall(name, {"skill": "review"}) for name in names])
        ask(tape, "anthropic", history, reply, marks)
        history += replayed("anthropic", reply)
        history += [result("anthropic", each.id, f"from {each.name}") for each in reply.tool_calls]
    ask(tape, "anthropic", [*history, user("Thanks.")], "Sure.", marks)
    fold([tape.messages], db=store.db)
    assert costs(store, "skill") == {"review": 0.0111, None: 0.0111}
    assert costs(store, "tool") == {None: 0.01665, "Read": 0.0037, "Bash": 0.00185}
    assert store("usage", "--by", "tool").lines[2].startswith("Read 2 ")
    steps = [line for line in store("show").lines if line.startswith(("tool", "result"))]
    assert [step.split()[-1 if step.startswith("result") else 1] for step in steps] == (
        ["Skill"] * 2 + ["Bash"] * 2 + ["Read"] * 4
    )


def test_show_marks_branches_and_compactions(store):
    tape, marks = Tape(), {"session-id": "s"}
    first = [user("One."), {"role": "assistant", "content": "Hi."}]
    summary = user("This session is being continued from a previous conversation. It was short.")
    for history in (
        first[:1],
        [*first, user("Two.")],
        [*first, user("No, three.")],
        [summary, user("Four.")],
    ):
        ask(tape, "anthropic", history, "Hi.", marks)
    fold([tape.messages], db=store.db)
    lines = store("show", "--tz", "Asia/Kolkata").lines
    assert lines[1].startswith("2027-01-02 14:23 Asia/Kolkata")
    assert [(line, lines[n + 1][:15]) for n, line in enumerate(lines) if line.startswith("--")] == [
        ("-- branches from an earlier point", "user No, three."),
        ("-- compacted: a summary replaces what came before", "summary This se"),
    ]


def test_states_and_lower_bounds(store):
    now = datetime.now(UTC)
    waiting = {"state": "waiting", "approval": {"tool": "Bash"}, "live_subagents": 2}
    store.write(session("new", now, **waiting), session("old", **waiting), call(at=now, session_id="new"))
    store.write(call("2", session_id="old", source="transcript"), call("1", session_id="old"))
    facts = [(r["state"], r["approval"], r["lower_bound"]) for r in store("sessions", "--json").rows]
    assert facts == [("waiting", {"tool": "Bash"}, False), ("inactive", None, True)]
    assert "waiting, 2 subagents" in store("sessions").out
    assert [row["lower_bound"] for row in store("usage", "--json").rows] == [True, False]
    assert costs(store, "user", "--since", "2h") == {USER: 1}
    for words in (["usage"], ["sessions"], ["show", "old"]):
        assert "$3.0000+" in (shown := store(*words)).out
        assert shown.lines[-1].startswith("+ is a lower bound")
    assert "+" not in store("show", "new").out


def generated(chance, count):
    for _ in range(count):
        who = {
            "user_id": chance.choice("ab"),
            "session_id": (name := chance.choice("stu")),
            "thread_id": name,
        }
        at = NOON + chance.randrange(1500) * MINUTE + timedelta(microseconds=chance.choice([0, 1]))
        made = call(
            chance.choice([None, *[Decimal(chance.randrange(10**13)).scaleb(-10)] * 9]),
            at,
            model=chance.choice("mn"),
            labels=chance.choice([{}, {"a": "b"}]),
            subscription=chance.random() < 0.2,
            cache_read_tokens=chance.choice([0, 5000]),
            cache_write_5m_tokens=chance.randrange(9000),
            source=chance.choice(["wire"] * 30 + ["transcript"]),
            system_id=who["user_id"],
            **who,
        )
        yield made
        for tool in chance.choices(["Bash", "Read", "Edit"], k=chance.randrange(4)):
            yield item("", "tool_call", at, tool=tool, model_call_id=made.id, **who)
        yield item("", chance.choice(["prompt", "context"]), at, skill=chance.choice([None, "x", "y"]), **who)


def test_sums_change_no_answer_and_every_grouping_adds_up(store, monkeypatch):
    db, chance = store.db, random.Random(8)
    spans = [(None, None), (7, 1207), (60, 600), (601, 612), (None, 500), (900, 100)]
    filters = [
        Filter(None, *(n and NOON + n * MINUTE for n in span), zone=ZoneInfo("Asia/Kolkata"))
        for span in spans
    ]
    filters.append(Filter("a", label="a=b", model="m"))

    def answers():
        calls, found = list(queries.export(db, "calls", None)), []
        for only in filters:
            inside = [
                each
                for each in calls
                if (only.since or NOON)
                <= each["started_at"]
                < (only.until or datetime.max.replace(tzinfo=UTC))
                and (
                    not only.user
                    or (each["user_id"], each["labels"], each["model"]) == ("a", {"a": "b"}, "m")
                )
            ]
            for group in ("day", "label", "tool", "skill"):
                found.append(rows := queries.usage_by_day(db, group, only))
                whole = queries.total(rows)
                assert (whole["calls"], whole["cost_usd"]) == (
                    len(inside),
                    sum(c["cost_usd"] or 0 for c in inside),
                )
            found.append(queries.cache_misses(db, only, lambda _: None))
        return found

    def add_up():
        with monkeypatch.context() as patch:
            patch.setattr(sums, "WORTH", 0)
            if store.url:
                asyncio.run(Reporting(Settings(store.variables)).once())
            else:
                queries.usage(db, "tool", Filter())
                assert {row["facet"] for row in db.rows("SELECT * FROM unsummed")} == {
                    "plain",
                    "skill",
                    "misses",
                }
                answers()
        assert not db.rows("SELECT 1 FROM unsummed")

    store.write(*(rows := list(generated(chance, 150))))
    calls = [row for row in rows if row.table == "calls"]
    plain = answers()
    add_up()
    assert answers() == plain
    for change in (
        calls[0].model_copy(update={"session_id": "moved", "thread_id": "moved"}),
        Tombstone(user_id=calls[1].user_id, id=calls[1].id, of="calls"),
        item(
            "",
            "tool_call",
            tool="Late",
            model_call_id=calls[2].id,
            **calls[2].model_dump(include={"user_id", "session_id"}),
        ),
    ):
        store.write(change)
    plain = answers()
    assert "Late" in str(plain)
    add_up()
    assert answers() == plain
    with db.transaction():
        folds.drop(db, folds.Key(generations.listed(db)[0].id, "a", "s"))
    assert answers() != plain


def test_completion_offers_commands_options_and_choices(tmp_path):
    scripts = {
        shell: run("completion", shell, TURNLOG_HOME=str(tmp_path)).out for shell in ("bash", "zsh", "fish")
    }
    assert all("time-zone" in script for script in scripts.values())
    ask_bash = """
        offer() { COMP_WORDS=(turnlog "$@"); COMP_CWORD=$#; _shtab_turnlog; echo "${COMPREPLY[@]}"; }
        offer se; offer usage --re; offer usage --by t; offer cache --cause ex"""
    done = subprocess.run(["bash"], input=scripts["bash"] + ask_bash, capture_output=True, text=True)
    offered = [set(line.split()) for line in done.stdout.splitlines()]
    assert offered[0] >= {"sessions", "search"}
    assert offered[1:] == [{"--repository"}, {"team", "tool"}, {"expiry"}]
    assert run("completion", "dos").refuses("invalid choice", status=2)


def test_a_report_with_nothing_to_process_loads_no_heavy_library(embedded):
    command = [sys.executable, "-X", "importtime", "-m", "turnlog.cli.main", "usage"]
    done = subprocess.run(
        command, env=embedded.env, cwd=embedded.folder, capture_output=True, text=True, check=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "sqlite3" in loaded
    assert not loaded & {"pydantic", "httpx", "aiohttp", "aiokafka", "psycopg", "genai_prices.data"}
