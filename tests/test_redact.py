"""Secrets are built at run time, so that no scanner takes this file for a leak."""

import base64
import json
import random
import re
import string
import time

import pytest

from turnlog.proxy_edge import secrets
from turnlog.proxy_edge.redact import Redactor
from turnlog.topics.errors import UserError


def noise(length, alphabet="abcdefghijkmnpqrstuvwyzABCDEFGHJKLMNPQRSTUVWYZ23456789"):
    return "".join(random.Random(length).choices(alphabet, k=length - 2)) + alphabet[0] + alphabet[-1]


def mark(kind):
    return f"[REDACTED:{kind}]"


def dump(value, **options):
    return json.dumps(value, **options).encode(errors="surrogatepass")


GITHUB = "gh" + "p_" + noise(36)
WORD = "sword" + "fish"
MIXED = noise(24)
BASIC = base64.b64encode(f"ada:{WORD}".encode()).decode()
BEGIN, END = (f"-----{word} RSA PRIVATE " + "KEY-----" for word in ("BEGIN", "END"))
PEM = "\n".join([BEGIN, noise(64), noise(63) + "+", noise(10) + "==", END])
TOKENS = [
    ("anthropic-key", "sk-" + "ant-api03-" + noise(90)),
    ("openrouter-key", "sk-" + "or-v1-" + noise(64)),
    ("openai-key", "sk-" + "proj-" + noise(60) + "_" + noise(40)),
    ("openai-key", "sk-" + noise(48)),
    ("xai-key", "xai-" + noise(80)),
    ("groq-key", "gsk_" + noise(52)),
    ("perplexity-key", "pplx-" + noise(48)),
    ("huggingface-token", "hf_" + noise(34)),
    ("aws-key", "AK" + "IA" + noise(16).upper()),
    ("aws-key", "AB" + "SK" + noise(127) + "="),
    ("aws-key", "bedrock-api-key-" + noise(400)),
    ("google-key", "AI" + "za" + noise(35)),
    ("google-token", "ya29." + noise(120)),
    ("digitalocean-token", "dop_v1_" + noise(64, "abcdef0123456789")),
    ("vault-token", "hvs." + noise(24)),
    ("github-token", GITHUB),
    ("github-token", "github_pat_" + noise(22) + "_" + noise(59)),
    ("gitlab-token", "glpat-" + noise(20)),
    ("atlassian-token", "ATATT3" + noise(170) + "=" + noise(8)),
    ("npm-token", "npm_" + noise(36)),
    ("pypi-token", "pypi-AgE" + noise(200)),
    ("docker-token", "dckr_pat_" + noise(27)),
    ("slack-token", "xox" + "b-1234567890-" + noise(24)),
    ("stripe-key", "sk_" + "live_" + noise(24)),
    ("turnlog-invitation", "turnlog-invitation-1." + noise(300)),
    ("sendgrid-key", "SG." + noise(22) + "." + noise(43)),
    ("jwt", "eyJ" + noise(17) + ".eyJ" + noise(60) + "." + noise(43)),
    ("private-key", "AGE-SECRET-" + "KEY-1" + noise(58).upper()),
    ("private-key", PEM),
]
ODD_PASSWORDS = [WORD.title() + tail for tail in ("(p2Lm9", ".Horse42", "'s", " and chips", "{x}9", "...9!")]
ODD_PASSWORDS += [head + MIXED for head in "[$=:\"'#"]
MARGINS = ["+", "-", "> ", "./.env:3:", ".env:", "conf/.env-3-", "3:", "     3\t+", "# "]
# The text with § for the secret, the secret, and its kind.
CONTEXTS = [
    ("DB_PASSWORD=§\nDEBUG=1", WORD, "password"),
    ("DB_PASSWORD=§", "p@ss\\w0rd!&é", "password"),
    ("PGPASSWORD=§ psql", "123456", "password"),
    ("export SMTP_PASS='§'", "two words", "password"),
    ('MYSQL_PWD="§" mysql', 'a\\"b c', "password"),
    ("     1\tA=b\r\n     2\tpassword=§\r\n", WORD, "password"),
    ("    12→db.password=§", WORD, "password"),
    ("SECRET_KEY_BASE=§", MIXED, "credential"),
    ("docker run -e SERVICE_TOKEN=§ image", MIXED, "credential"),
    ("MAPS_KEY=§", MIXED, "credential"),
    ("GITHUB_TOKEN=§", GITHUB, "github-token"),
    ("aws_secret_access_key = §", noise(20) + "/" + noise(19), "credential"),
    ("db:\n  password: §\n", WORD + "9", "password"),
    ('client = Client(api_key="§")', MIXED, "credential"),
    ('  3\t  "client_secret": "§",', MIXED, "credential"),
    ('write("A=1\\nAPI_KEY=\\"§\\"\\n")', MIXED, "credential"),
    ('write("A=1\\nAPI_KEY=§\\nB=2")', MIXED, "credential"),
    ("Server=db;Password=§;Pooling=true", WORD, "password"),
    ("login --password=§ -v", WORD, "password"),
    ("login --api-key § -v", MIXED, "credential"),
    ("postgresql://app:§@db.test:5432/app", WORD, "password"),
    ("redis://:§@cache.test", "a@b#c", "password"),
    ("https://§@git.test/team/app.git", MIXED, "password"),
    ("https://x-access-token:§@git.test/app.git", GITHUB, "github-token"),
    ("https://api.test/v1?page=2&api_key=§&sort=name", MIXED, "credential"),
    ("https://files.test/a?X-Amz-Signature=§", MIXED, "credential"),
    ("next=%2Fhome%3Ft%3D§", GITHUB, "github-token"),
    ("\x1b[32m§\x1b[0m", GITHUB, "github-token"),
    ("-§\n+nothing", GITHUB, "github-token"),
    ('curl -H "Authorization: Bearer §" https://api.test', MIXED, "credential"),
    ("curl -H 'Authorization: Basic §'", BASIC, "credential"),
    ("curl -H 'Authorization: token §'", MIXED, "credential"),
    ("curl -H 'X-Api-Key: §'", MIXED, "credential"),
    ("Bearer §", MIXED, "credential"),
    ("curl -s -u ada:§ https://api.test", WORD, "password"),
    ("     1\t§\n     6\tdone", PEM.replace("\n", "\n     2\t"), "private-key"),
    ('key = "§\\n"', PEM.replace("\n", "\\n"), "private-key"),
    ("$ head -2 id_rsa\n§", f"{BEGIN}\n{noise(64)}", "private-key"),
    ("§", PEM.replace("\n", "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A1B\n\n", 1), "private-key"),
    ('{"user": "ada", "password": "§"}', WORD, "password"),
    ('{"headers": {"Authorization": "Bearer §"}}', MIXED, "credential"),
    ('[{"cmd": "echo \\"x\\"\\nDB_PASSWORD=\\"§\\""}]', WORD, "password"),
    *(("A=1\nDB_PASSWORD=§\nB=2", password, "password") for password in ODD_PASSWORDS),
    ("+db_password=§\n", "Sword(fish.9", "password"),
    ("DB_PASSWORD=§ # the old one\r\n", "two words", "password"),
    ("DB_PASSWORD='§'", "$" + WORD.upper(), "password"),
    ("  - DB_PASSWORD=§", "Sword.Fish42", "password"),
    ("DB_PASSWORD=§ ./migrate up", WORD, "password"),
    ("DB_PASSWORD=§ DB_USER=ada serve", WORD, "password"),
    ("DB_PASSWORD=§ serve --port 80", WORD, "password"),
    ("export DB_PASSWORD=§; serve", WORD, "password"),
    ("DB_PASSWORD=§ && serve", WORD, "password"),
    ("API_KEY=§ command args", MIXED, "credential"),
    ("API_KEY=$KEY DB_PASSWORD=§ serve", WORD, "password"),
    ("A=1\0DB_PASSWORD=§\0B=2", WORD, "password"),
    *(
        ("postgres://app:§@db/app", p, "password")
        for p in (f"{MIXED}/+", f"7/{MIXED}", "12345#x", "$" + MIXED)
    ),
    ("postgres://app:§@/app?host=/run/db", WORD, "password"),
    *((margin + "db_password=§", WORD, "password") for margin in MARGINS),
    *((margin + "DB_PASSWORD=§", "sword(fish 9", "password") for margin in MARGINS),
    ('     1\t{\n     2\t  "password": "§"\n     3\t}', WORD + "!", "password"),
    ('Exit code 0\nOutput:\n{"password": "§"}', WORD + "!", "password"),
    ("word\x1b[01;31m\x1b[K§\x1b[m", GITHUB, "github-token"),
    ('Output:\n{"out": "\\u001b[K§"}', GITHUB, "github-token"),
    ("\x1b[K§", GITHUB.replace("_", "_\x1b[m\x1b[K"), "github-token"),
    ("DB_\x1b[31m\x1b[KPASSWORD\x1b[m\x1b[K=§\x1b[m", WORD, "password"),
    *((name + "=§", WORD, "password") for name in ("PASS", "DBPASS", "PASSWORD2", "SMTP_PW")),
    ("DB_PASS_PROD=§", "sword_fish", "password"),
    ("API_KEYS=§", f"{MIXED},{MIXED}", "credential"),
    ("JWT_SECRET=§", noise(12, "0123456789"), "credential"),
    ("    client-key-data: §\n", base64.b64encode(PEM.encode()).decode(), "private-key"),
    ('{"auths": {"ghcr.io": {"auth": "§"}}}', BASIC, "credential"),
    ('     3\t  "auth": "§"', BASIC, "credential"),
    ("//registry.test/:_auth=§", BASIC, "credential"),
    ("machine git.test login ada password §", WORD, "password"),
    ("     1\tmachine git.test\n     2\t  login ada\n     3\t  password §\n", WORD, "password"),
    ("- name: DB_PASSWORD\n  value: §\n- name: A", WORD, "password"),
    ('     8→- name: API_KEY\n     9→  value: "§"', MIXED, "credential"),
    ('[{"name": "DB_PASSWORD", "value": "§"}]', WORD, "password"),
    *((f'{left} "§"', MIXED, "password") for left in ("password: str =", "password :=", "'password' =>")),
    ("CONN=Server=db;Password=§;Encrypt=true", "sw(ord#fi&sh", "password"),
    *(("see\n§\n", token, kind) for kind, token in TOKENS),
]
HARMLESS = [
    "password = get_password()",
    "password=get_password()",
    "token=self.token",
    "TOKEN=settings.github.token",
    "token = " + "ab.cd" * 50 + "@",
    "API_KEY=$API_KEY",
    'API_KEY="${API_KEY:-}"',
    "API_KEY=$(cat key.txt)",
    "API_KEY=${{ secrets.API_KEY }}",
    "API_KEY=<your key>",
    "API_KEY=your-api-key-here",
    "API_KEY=sk-xxxxxxxxxxxx",
    "API_KEY=sk-...",
    "API_KEY=OPENAI_API_KEY",
    "DB_PASSWORD=\nDB_HOST=localhost",
    "DB_PASSWORD_FILE=secrets.txt",
    "GOOGLE_APPLICATION_CREDENTIALS=/etc/app/account.json",
    "PWD=/home/ada OLDPWD=elsewhere MAX_TOKENS=100000000 SORT_KEY=created_at",
    'env = "API_KEY=" + key + "\\n"',
    'line.startswith("DB_PASSWORD=") and name == "x"',
    "connect(user=user, password=password2, token=sha256_digest_of_file)",
    "connect(PASSWORD=pw_text, API_KEY=os.environ['KEY'])",
    "if password == other1234: secret: str = None",
    "authorization = parts[1].encode('ascii')",
    'password = input("Password: ")',
    'headers = {"Authorization": f"Bearer {token}"}',
    "Use Bearer authentication or basic auth, with the --password option.",
    "curl -u $USER:$TOKEN https://api.test; docker run -u 1000:1000",
    "postgresql://user:password@localhost postgresql://app:${DB_PASSWORD}@db",
    "ssh://git@git.test:22/app.git http://localhost:8080?mail=ada@mail.test",
    f'if text.startswith("{BEGIN}") and text.endswith("{END}"):',
    PEM.replace("RSA PRIVATE", "PUBLIC"),
    "private_key: Ed25519PrivateKey\npassword: Utf8String;\nsecret: Uint8ArrayLike;",
    'TOKEN_EOF="end_of_file"\nMIN_PASS_RATE=0.95\nSECRET_MANAGER_REGION=us-east-1',
    '{"generate-password": "^1.7.1", "credentials":"same-origin", "auth": "required"}',
    '     4\t"generate-password": "^1.7.1",\nfetch(url, {"credentials":"same-origin"})',
    'API_KEY=os.environ["KEY"]\nDB_PASSWORD=os.getenv("PW", "")\nAPI_KEY=process.env.KEY || ""',
    'DB_PASSWORD=$db_password\nDB_PASSWORD="$1"\nDB_PASSWORD=$PW serve\nAPI_KEY=`cat key`',
    "API_TOKEN=get_token(n)\nDB_PASSWORD=c.password()\npassword=self.password\npassword=f(x)",
    "API_KEY=x command args\nPGPASSWORD=x psql mydb",
    'PASS=0\nPASS=$((PASS + 1))\nPASS="\\033[32m"\nGIT_ASKPASS=helper\nBYPASS=always',
    "--- PASS: TestSha256Sum\na();P.Minipass=P.isStream=void 0",
    "https://npm.test:443/@scope/p http://web:3000/users/Ada@mail.test http://[::1]:80/a@b",
    "postgres://db:5432/app?user=ada@corp file://C:/Users/Ada@corp docker://hub:5000/app@sha256:0a",
    "http://localhost:${PORT}/@vite/client postgres://app:{self.password}@db redis://:$PW@cache",
    "- name: DB_PASSWORD\n  valueFrom:\n- name: DB_HOST\n  value: database\n- name: API_KEY\n  value: $(KEY)",
    '{name: "DB_PASSWORD", value: settings}',
    "The machine asks for a password whenever it starts.",
    "task-" + noise(40),
    '{"password": "Password", "token": "identifier", "key": "' + MIXED + '", "user_authorization": "high"}',
    dump({"next_page_token": MIXED, "prompt_cache_key": MIXED, "signature": MIXED, "id": MIXED}).decode(),
    noise(300) + "/" + GITHUB + "/" + noise(300) + "==",
    "data:image/png;base64," + noise(300) + "+" + GITHUB + "+",
]
SPELLINGS = {
    "ascii": dump,
    "utf-8": lambda value: dump(value, ensure_ascii=False, separators=(",", ":")),
    "indented": lambda value: dump(value, indent=2),
    "needless escapes": lambda value: dump(value).replace(b"/", b"\\/").replace(b"=", b"\\u003d"),
}
redactor = Redactor()


def nested(text):
    return {"text": text, "arguments": json.dumps({"command": text}), "n": 1}


@pytest.mark.parametrize(("template", "secret", "kind"), CONTEXTS, ids=range(len(CONTEXTS)))
def test_a_secret_is_replaced_alike_however_it_is_escaped(template, secret, kind):
    text, clean = template.replace("§", secret), template.replace("§", mark(kind))
    assert redactor.text(text) == clean
    assert redactor.text(clean) == clean
    assert redactor.body(text.encode()).clean == clean.encode()
    for spell in SPELLINGS.values():
        assert redactor.body(spell(nested(text))).clean == spell(nested(clean))


SYMBOLS = string.ascii_letters + string.digits + "!@#$%^&*()-_=+[]{}.,:?"


@pytest.mark.parametrize(
    ("template", "alphabet"),
    [
        ("A=1\nDB_PASSWORD=§\nB=2", SYMBOLS),
        ("+SECRET_KEY='§'", SYMBOLS),
        ("Server=db;Password=§;", SYMBOLS),
        ("- name: DB_PASSWORD\n  value: §", SYMBOLS),
        ("postgres://app:§@db/app", string.ascii_letters + string.digits + "+/"),
    ],
    ids=range(5),
)
def test_random_passwords_go_whole(template, alphabet):
    rng = random.Random(4)
    for _ in range(500):
        clean = redactor.text(template.replace("§", "".join(rng.choices(alphabet, k=20))))
        assert re.sub(r"\[REDACTED:\w+\]", "§", clean) == template


@pytest.mark.parametrize(
    "filler",
    [
        "\0TOKEN=$A",
        "\\nTOKEN=$A ",
        "name: DB_PASS value: $A ",
        "name:DB_PASS,value:",
        "://a:1/",
        "machine a ",
        "\x1b[",
    ],
)
def test_time_is_linear(filler):
    def seconds(count):
        start = time.thread_time()
        redactor.text(filler * count + "@a password")
        return time.thread_time() - start

    assert seconds(16_000) < 24 * seconds(2_000) + 0.05


def test_every_kind_of_token_has_a_case():
    assert {kind for kind, _, _ in secrets.TOKENS} == {kind for kind, _ in TOKENS}


@pytest.mark.parametrize("text", HARMLESS, ids=lambda text: text[:40])
def test_ordinary_text_is_untouched(text):
    assert redactor.text(text) == text
    body = dump(nested(text))
    assert redactor.body(body).clean is body


def test_credential_fields_of_a_request_go_but_their_schemas_stay():
    def request(token):
        return {
            "mcp_servers": [{"name": "docs", "authorization_token": token}],
            "tools": [{"input_schema": {"properties": {"password": {"type": "string"}}}}],
        }

    assert redactor.body(dump(request(WORD))).clean == dump(request(mark("credential")))


@pytest.mark.parametrize("around", [b"\xff\xfe\x00", b"\\ud83d", b"\\q", "\u2028".encode()])
def test_broken_text_around_a_secret_is_kept(around):
    body = b'{"a":"%s\\n%%s\\n%s' % (around, around)
    assert redactor.body(body % GITHUB.encode()).clean == body % mark("github-token").encode()


def test_own_patterns_match_the_text_as_the_user_sees_it():
    own = Redactor([r'^café "\w+"$', r"\d{9}", r"[A-Z]{8}"])
    text, clean = '😀\ncafé "noir"\n123456789', f"😀\n{mark('custom')}\n{mark('custom')}"
    assert own.text(text) == clean
    assert own.text(clean) == clean
    for spell in SPELLINGS.values():
        assert own.body(spell([nested(text), 123456789])).clean == spell([nested(clean), 123456789])


def test_a_secret_glued_to_another_goes_too():
    clean = Redactor([r"PIN-\d+"]).text(f"PIN-1{GITHUB} PIN-2{GITHUB}.")
    assert clean == "{0}{1} {0}{1}.".format(mark("custom"), mark("github-token"))


@pytest.mark.parametrize("pattern", ["(", "a*", "a{99999999999}", 5])
def test_a_bad_pattern_is_a_user_error(pattern):
    with pytest.raises(UserError, match=re.escape(repr(pattern))):
        Redactor([pattern])


SCRAPS = [
    '"',
    "\\",
    "\\\\",
    "\n",
    " ",
    "é😀",
    "\ud83d ",
    "=",
    ":",
    "{",
    '{"',
    "PIN-1234",
    "password",
    GITHUB[:9],
]


def some_text(rng):
    def part():
        template, secret, _ = rng.choice(CONTEXTS)
        return rng.choice([template.replace("§", secret), rng.choice(HARMLESS), *rng.sample(SCRAPS, 3)])

    return rng.choice(["", " ", "\n"]).join(part() for _ in range(rng.randrange(4)))


def some_body(rng):
    keys = ["text", "password", "api_key", "passport"]
    return [{rng.choice(keys): rng.choice([some_text(rng), WORD, nested(some_text(rng))])} for _ in range(4)]


@pytest.mark.parametrize("patterns", [[], [r"PIN-\d+"]])
def test_a_base_never_changes_the_result(patterns):
    rng, own = random.Random(1), Redactor(patterns)
    for _ in range(60):
        base = own.body(dump(some_body(rng)))
        for _ in range(10):
            old, other = base.original, dump(some_body(rng))
            # Any splice, valid JSON or not, so that an edit can end inside a key, an escape or a secret.
            at, take = rng.randrange(len(old)), rng.randrange(len(other))
            middle = rng.choice([other[take : take + rng.choice([1, 5, 200])], b"", b"\\", b'"'])
            new = old[:at] + middle + old[at + rng.choice([0, 1, 5, 50]) :]
            base = own.body(new, base)
            assert base.clean == own.body(new).clean


def test_a_changed_key_changes_what_its_unchanged_value_is():
    plain, secret = dump({"passport": WORD, "n": "1"}), dump({"password": WORD, "n": "1"})
    assert WORD.encode() not in redactor.body(secret, redactor.body(plain)).clean
    assert redactor.body(plain, redactor.body(secret)).clean is plain


@pytest.mark.parametrize("indent", [None, 8])
def test_a_changed_name_changes_what_its_unchanged_value_is(indent):
    def body(label, name):
        return dump([{label: name, "value": WORD}, "x"], indent=indent)

    secret = body("name", "DB_PASSWORD")
    for plain in (body("name", "DB_PASSPORT"), body("game", "DB_PASSWORD")):
        assert WORD.encode() not in redactor.body(secret, redactor.body(plain)).clean
        assert redactor.body(plain, redactor.body(secret)).clean is plain


def test_only_the_strings_that_changed_are_scanned(monkeypatch):
    history = ["a" * 50 + " " + GITHUB] * 1000
    base = redactor.body(dump([*history, *history]))
    sizes, suspects = [], secrets.suspects
    monkeypatch.setattr(secrets, "suspects", lambda raw: sizes.append(len(raw)) or suspects(raw))
    result = redactor.body(dump([*history, "new", *history]), base)
    assert result.clean.count(b"REDACTED") == 2000
    assert sum(sizes) < 1000


def test_json_stays_valid_and_a_second_pass_changes_nothing():
    rng, own = random.Random(2), Redactor([r"PIN-\d+"])
    for _ in range(500):
        text = some_text(rng)
        clean = own.body(dump(nested(text))).clean
        assert json.loads(clean) == nested(own.text(text))
        assert own.body(clean).clean is clean


@pytest.mark.parametrize(
    "filler",
    ["A", " ", '"', "\\", "-eyJ", "token=", "?token=a", "a://b:", "password='", BEGIN, '{"', "bearer "],
)
def test_a_secret_is_found_after_a_long_run(filler):
    text = filler * (200_000 // len(filler)) + " \n" + GITHUB
    assert json.loads(redactor.body(dump([text])).clean)[0].endswith(mark("github-token"))


def anthropic(kind, key):
    return lambda n, part: {"type": "content_block_delta", "index": n, "delta": {"type": kind, key: part}}


def responses(kind):
    return lambda n, part: {"type": f"response.{kind}.delta", "item_id": f"item_{n}", "delta": part}


def chat(key):
    return lambda n, part: {"choices": [{"index": n, "delta": {key: part}}]}


def chat_tool(n, part):
    return {
        "choices": [{"index": 0, "delta": {"tool_calls": [{"index": n, "function": {"arguments": part}}]}}]
    }


DELTAS = {
    "text_delta": anthropic("text_delta", "text"),
    "thinking_delta": anthropic("thinking_delta", "thinking"),
    "partial_json": anthropic("input_json_delta", "partial_json"),
    "output_text": responses("output_text"),
    "function_call_arguments": responses("function_call_arguments"),
    "content": chat("content"),
    "reasoning_content": chat("reasoning_content"),
    "tool_calls": chat_tool,
}
FRAMINGS = {
    "lf": lambda events: (
        b"".join(b"event: e\ndata: %s\n\n" % event for event in events) + b"data: [DONE]\n\n"
    ),
    "crlf": lambda events: b"".join(b": ping\r\ndata:%s\r\n\r\n" % event for event in events),
    "cr": lambda events: b"\xef\xbb\xbf" + b"".join(b"data: %s\r\r" % event for event in events),
    "socket": b"\x1e".join,
}


def fragment(event):
    """The streamed text is the last value of each event above."""
    while not isinstance(event, str):
        event = event[-1] if isinstance(event, list) else [*event.values()][-1]
    return event


def events_of(stream):
    return [json.loads(found) for found in re.findall(rb"\{[^\r\n\x1e]*", stream)]


@pytest.mark.parametrize("frame", FRAMINGS.values(), ids=FRAMINGS)
@pytest.mark.parametrize("delta", DELTAS.values(), ids=DELTAS)
def test_interleaved_deltas_join_to_what_the_next_request_resends(delta, frame):
    rng, own = random.Random(3), Redactor([r"PIN-\d+"])
    for _ in range(25):
        arguments = {"command": some_text(rng), "password": rng.choice([WORD, ""])}
        texts, parts, order = [some_text(rng), json.dumps(arguments)], [], []
        rest = list(texts)
        while any(rest):
            n, size = rng.randrange(2), rng.choice([1, 7, 60])
            parts.append(delta(n, rest[n][:size]))
            order.append(n)
            rest[n] = rest[n][size:]
        stream = frame([*map(dump, parts), dump({"type": "done", "texts": texts})])
        clean = own.stream(stream)

        *events, done = events_of(clean)
        joined = ["".join(fragment(e) for m, e in zip(order, events, strict=True) if m == n) for n in (0, 1)]
        resent = json.loads(own.body(dump({"texts": texts, "input": arguments})).clean)
        assert joined == resent["texts"] == done["texts"]
        assert json.loads(joined[1]) == resent["input"]
        assert re.sub(rb"\{[^\r\n\x1e]*", b"", clean) == re.sub(rb"\{[^\r\n\x1e]*", b"", stream)
        assert (clean == stream) == (joined == texts)
        assert own.stream(clean) == clean


def test_a_fragment_that_only_looks_secret_alone_stays():
    stream = FRAMINGS["lf"](dump(chat("content")(0, part)) for part in ("DB_PASSWORD=read_", "it()"))
    assert redactor.stream(stream) == stream


def test_an_event_may_span_data_lines():
    stream = b"".join(
        b'data: {"delta":\ndata: "%s"}\n\n' % part.encode() for part in (GITHUB[:9], GITHUB[9:])
    )
    assert [event["delta"] for event in events_of(redactor.stream(stream))] == [mark("github-token"), ""]


@pytest.mark.parametrize(
    "template",
    [
        '{"error": {"message": "bad key §"}}',
        "<html>bad key §</html>",
        ": §\n\ndata: {}\n\n",
        "data: §\n\n",
        'data: {"delta":"cut off at §',
        'data: {"delta":"a","note":"§"}\n\n',
        'data: {"choices":[1,{"delta":{"content":5,"tool_calls":"§"}}],"delta":null}\n\n',
        '\x1e{"a":"§"}\x1enot json §',
    ],
)
def test_a_secret_outside_the_deltas_goes_too(template):
    clean = redactor.stream(template.replace("§", GITHUB).encode())
    assert clean == template.replace("§", mark("github-token")).encode()
