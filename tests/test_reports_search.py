"""Search and prompts, on both databases."""

import random
from datetime import timedelta

import pytest
from dialects import ask
from reporting import KINDS, NOON, item, run, session, store_of
from tape import USER, Tape, fold

from turnlog.proxy_edge.spool import Spool
from turnlog.sinks import queries, word_index
from turnlog.sinks.queries import fulltext
from turnlog.topics.rows import Tombstone
from turnlog.topics.settings import Settings

TEXTS = {
    "code": "def parse_config(path): return self.getUserById(x)->id  # 100% of --dry-run",
    "path": "See /work/shop/src/cart.test.ts:12 at 12e45f9, or dev@example.com",
    "json": r'{"command":"cd C:\\new\\table\nmake_target \"all of it\"\n\tindented"}',
    "words": "Größe und ÉCOLE, Привет; config the parse",
    "unspaced": "使用helper函数处理日本語",
    "huge": " ".join(f"w{n:x}" for n in range(150_000)) + " needle_at_the_end " + "z" * 50_000,
}
RULES = "You help.\n\n# Tone\nBe brief.\n```\n# not a heading\n```\n\n# Tools\nUse them.\n"
NEW_RULES = RULES.replace("brief", "kind").replace("# Tools", "# Safety")


@pytest.fixture(scope="module", params=KINDS)
def store(request, tmp_path_factory):
    with store_of(request, tmp_path_factory.mktemp("home")) as store:
        for n, (name, text) in enumerate(TEXTS.items()):
            store.write(item(text, at=NOON - timedelta(days=n), id=name))
        store.write(
            session(title="Mine", repository="shop"),
            item("parse_config", id="theirs", user_id="bob", at=NOON + timedelta(1)),
        )
        tape = Tape("prompter")
        for system, about in ((RULES, "Reads."), (RULES, "Reads."), (NEW_RULES, "Reads files.")):
            ask(tape, "anthropic", system=system, tools=[{"name": "Read", "description": about}])
        fold([tape.messages], db=store.db)
        yield store


@pytest.fixture(autouse=True)
def all_but_the_latest_items_go_through_the_index(monkeypatch):
    monkeypatch.setattr(fulltext, "RECENT", 1)


def found(store, *words):
    return [hit["id"] for hit in store("search", "--json", *words).rows]


def test_terms_are_found_as_people_type_them(store):
    expected = {
        "code": [
            "parse_config(path)",
            "PARSE_CONF",
            "getuser",
            "self.getUserById",
            "->",
            "100%",
            "--dry-run",
        ],
        "path": [
            "src/cart.test.ts",
            "cart.test",
            "/work/shop",
            "12e45f9",
            "12e4",
            "@example.com",
            "ts:12 see",
        ],
        "json": [r"C:\new\table", "make_target", '"all of it"', "indented"],
        "words": ["größe", "école", "привет", '"config the"'],
        "unspaced": ["helper", "日本", "helper函数"],
        "huge": ["needle_at_the_end", "w1 w249ef", "z" * 3000],
        None: [
            "arse_config",
            "parse-config",
            "parse_config absent",
            '"the config"',
            "c_rt",
            "turnloghugeitem",
        ],
    }
    for name, texts in expected.items():
        for text in texts:
            assert found(store, "--user", USER, "--", text) == [name] * bool(name), text


def test_hits_are_the_latest_first_and_obey_filters(store):
    assert found(store, "parse", "config") == ["theirs", "code", "words"]
    assert found(store, "parse", "--limit", "1") == ["theirs"]
    assert found(store, "parse", "--repository", "shop", "--since", "2026-05-31") == ["code"]
    for ids, count in ((["bob"], 1), ([], 0)):
        assert len(queries.search(store.db, "parse", queries.Filter(user_ids=ids))) == count
    assert store("search", "getUserById").lines == [
        f"s 2026-06-01 12:00 UTC {USER} prompt Mine",
        " ".join(TEXTS["code"].split()),
    ]
    assert store("search", "absent").lines == ["No item holds all of that."]
    assert store("search", " ").refuses("nothing to search for")


def test_any_text_is_a_query(store):
    chance = random.Random(8)
    pieces = [*"\"'*:&|!()<>-^%_?\\{}\0\udc80İß\u0301 😀", "AND", "OR", "NOT", "NEAR", "text:", "%s", "parse"]
    for text in [
        "x " * 9000,
        *("".join(chance.choices(pieces, k=chance.randrange(1, 5))) for _ in range(60)),
    ]:
        for hit in queries.search(store.db, text, queries.Filter("bob")):
            assert "".join(hit["snippet"]) == "parse_config"


def test_the_index_follows_rewrites_and_tombstones(store, monkeypatch):
    monkeypatch.setattr(word_index, "BATCH", 2)
    store.write(*(item(f"quokka {n}", id=f"q{n}") for n in range(5)))
    assert len(found(store, "quokka")) == 5
    store.write(item("wombat", id="q0"), Tombstone(user_id=USER, id="q1", of="items"))
    assert (found(store, "quokka"), found(store, "wombat")) == (["q4", "q3", "q2"], ["q0"])


def test_what_is_forgotten_leaves_the_index_file(tmp_path):
    def record(name, text):
        tape.messages.clear()
        ask(tape, "anthropic", text, headers={"session-id": name})
        with Spool(Settings(home)) as spool:
            spool.append(USER, tape.messages)

    def sessions_with(word):
        return [hit["session_id"] for hit in run("search", word, "--json", **home).rows]

    home, tape = {"TURNLOG_HOME": str(tmp_path)}, Tape()
    record("kept", "zebra")
    record("private", "xylophonist zebra")
    assert sessions_with("xylophonist") == ["private"]
    assert run("forget", "session", "private", "--yes", **home).status == 0
    assert not [file for file in tmp_path.glob("turnlog.db*") if b"ylophonist" in file.read_bytes()]
    record("next", "yak")  # its rows take the erased ones' numbers
    assert [sessions_with(word) for word in ("xylophonist", "zebra", "yak")] == [[], ["kept"], ["next"]]
    for words in (["replay"], ["replay", "promote"], ["search", "yak"], ["replay", "discard"]):
        assert run(*words, **home).status == 0
    assert sessions_with("yak") == ["next"]


def test_prompts_are_listed_shown_by_section_and_compared(store):
    new, old = store("prompts", "--json").rows
    assert [(row["calls"], row["sessions"], row["size"]) for row in (new, old)] == [
        (1, 1, len(NEW_RULES)),
        (2, 1, len(RULES)),
    ]
    assert (
        store("prompts").lines[2].startswith(f"{old['id'][:12]} 2027-01-02 08:53 2027-01-02 08:53 prompter")
    )
    old, new = old["id"][:8], new["id"]
    assert store("prompts", "sections", old).lines == ["SIZE SECTION", "9 (opening)", "40 Tone", "17 Tools"]
    assert store("prompts", "show", old, "--section", "tool").lines == ["== Tools", "# Tools", "Use them."]
    differences = store("prompts", "diff", old, new).lines
    assert [line for line in differences if line[0] == "="] == [
        "== Tone (changed)",
        "== Safety (added)",
        "== Tools (removed)",
    ]
    assert {"-Be brief.", "+Be kind."} < set(differences)
    assert store("prompts", "diff", old, old).lines == ["No difference."]
    tools = [row["id"] for row in store("prompts", "--tools", "--json").rows]
    (change,) = store("prompts", "diff", *reversed(tools), "--json").rows
    assert (change["title"], change["lines"][1:3]) == ("Read", ["-Reads.", "+Reads files."])
    assert store("prompts", "show", old, "--user", "bob").refuses("no prompt has an id that begins")
    assert store("prompts", "show", old, "--section", "none").refuses("no section has 'none'")
    assert store("prompts", "diff", old).refuses("takes two ids")
    assert queries.prompts(store.db, queries.Filter(user_ids=["bob"])) == []
