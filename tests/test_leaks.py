"""Plants secrets and paused text wherever they can enter, and searches wherever they could end up."""

import gzip
import json
import subprocess
from typing import get_args

from desk import Launch, on_topic, readable, spooled, status
from dialects import request, user
from fake_provider import Reply, ToolCall
from harness import wait_for

from turnlog.cli.main import TABLES
from turnlog.topics.kafka import Topic
from turnlog.topics.settings import Settings

PLACES = """header kept_header query kept_query userinfo remote command label prompt streamed tool compressed
    boundary pattern paused paused_answer""".split()
# Each is the end of its secret, so that a secret which is only half removed is found too.
TELLTALE = {place: f"Zq{number:02}x7Kw" * 2 for number, place in enumerate(PLACES)}
VISIBLE = "plain words"


def token(place):
    return "gh" + "p_" + "a1B2c3D4e5F6g7H8i9J0" + TELLTALE[place]


def plant(laptop):
    """Returns what the launches wrote to stderr."""
    remote = f"https://me:{TELLTALE['remote']}@forge.test/shop.git"
    for words in (["init"], ["remote", "add", "origin", remote]):
        subprocess.run(["git", *words], cwd=laptop.folder, env=laptop.env, check=True, capture_output=True)
    laptop.env |= {"TURNLOG_LABELS": f"key={token('label')}", "TURNLOG_REDACT": r"ACME-\w+"}
    errors = laptop.run("run", "--", "git", "-c", f"a.b={token('command')}", "--version").stderr
    with Launch(laptop, upstream=f"http://me:{TELLTALE['userinfo']}@127.0.0.1:{{port}}") as launch:
        launch.ask(
            f"{VISIBLE} {token('prompt')} ACME-{TELLTALE['pattern']}",
            Reply(f"It is {token('streamed')}.", [ToolCall("Bash", {"command": f"gh {token('tool')}"})]),
            headers={"x-api-key": TELLTALE["header"], "user-agent": f"tool/1 {token('kept_header')}"},
            query=f"?key={TELLTALE['query']}&beta={token('kept_query')}",
        )
        packed = gzip.compress(json.dumps(request("anthropic", token("compressed"))).encode())
        launch.ask(None, session="packed", headers={"content-encoding": "gzip"}, content=packed)
        # The second body differs from the first only in the half that makes a token of it.
        for text in (token("boundary")[:12], token("boundary")):
            launch.ask(f"{'Some words. ' * 50}{text} and more", session="edited")
        laptop.run("pause")
        launch.ask(TELLTALE["paused"], TELLTALE["paused_answer"], "private")
        laptop.run("resume")
        history = [user(TELLTALE["paused"]), {"role": "assistant", "content": TELLTALE["paused_answer"]}]
        for session in ("private", "fork"):
            launch.ask([*history, user("Go on.")], f"You said {TELLTALE['paused']}.", session)
        assert token("prompt") in json.dumps(launch.provider.requests[0].body)
        return errors + "\n".join(launch.finish())


def assert_clean(laptop, places):
    laptop.wait_for_rows("calls", 6)
    places |= {table: laptop.run("export", table).stdout for table in TABLES}
    places |= {path.name: path.read_bytes().decode("latin-1") for path in laptop.home.rglob("*.*")}
    leaks = [(kind, place) for place, text in places.items() for kind in PLACES if TELLTALE[kind] in text]
    assert leaks == []
    # The search sees through each encoding, and the secrets did arrive, as placeholders.
    assert all(VISIBLE in places[place] for place in ("raw", "items", "har"))
    assert "It is [REDACTED:github-token]." in places["items"]
    assert "forge.test/shop" in places["raw"]


def test_nothing_leaks_in_embedded_mode(embedded):
    errors = plant(embedded)
    assert_clean(embedded, {"stderr": errors, "raw": readable(spooled(Settings(embedded.env)))})


def test_nothing_leaks_in_team_mode(idle_team):
    laptop = idle_team.laptop()
    places = {"stderr": plant(laptop)}  # with no topic yet, all of it stays in the spool
    places["spool"] = readable(spooled(Settings(laptop.env)))
    worker = idle_team.start_worker()
    wait_for(lambda: not status(laptop)["spool_messages"], "the spool to ship")
    laptop.wait_for_rows("calls", 6)
    laptop.wait_for_rows("items", 8)
    for topic in get_args(Topic):
        messages = on_topic(idle_team.env, topic)
        key = topic if topic == "raw" else f"topic {topic}"
        places[key] = readable(messages) if topic == "raw" else b"".join(messages).decode("latin-1")
    assert VISIBLE in places["spool"] and VISIBLE in places["topic items"]
    assert_clean(laptop, places | {"log": worker.log})
