"""The dashboard over HTTP, on both databases: who gets in, who reads what, and what the numbers are."""

import json
import socket
from datetime import UTC, datetime, timedelta

import httpx
import office as team
import pytest
from browser import served
from office import ADMIN, ALIAS, COLLEAGUE, FORK, IMPORTER, OWNER, OWNER_LOGIN, PRIVATE, SESSION
from oidc_provider import authorize

from turnlog.dashboard import views, words
from turnlog.sinks import queries
from turnlog.sinks.har import har
from turnlog.sinks.queries.limits import windows

LISTS = [view.__name__ for view in views.LISTS]


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def office(request, tmp_path_factory):
    postgres = request.getfixturevalue("postgres") if request.param == "postgresql" else None
    with team.office(tmp_path_factory.mktemp("office"), postgres) as made:
        yield made


def paths(view):
    return "/" if view == "usage" else f"/{view}", f"/api/{view}"


def logged(office):
    return [
        tuple(row.values()) for row in office.rows("SELECT reader, user_id, what, target FROM admin_reads")
    ]


def test_no_view_is_served_without_signing_in(office):
    with office.client() as client:
        for view in views.VIEWS:
            page, api = (client.get(path) for path in paths(view))
            assert (page.status_code, api.status_code) == (303, 401)
        asked = httpx.URL(page.headers["location"]).params
        assert asked["code_challenge_method"] == "S256" and asked["state"] and asked["nonce"]
        assert client.get("/healthz", headers={"host": "probe.invalid"}).text == "ok"
    assert office.visitor(ADMIN).get("/", headers={"host": "other.invalid"}).status_code == 421


def test_sign_in_needs_a_verified_address_that_belongs_to_the_team(office):
    expected = {
        f"unverified:{ADMIN}": 403,
        "stranger@example.org": 403,
        OWNER: 403,  # a person who lists identities can use only those
        "lead@staff.example.com": 303,
        OWNER_LOGIN.lower(): 303,
    }
    for login, status in expected.items():
        with office.client() as client:
            assert office.sign_in(client, login).status_code == status, login
            assert client.get("/api/usage").status_code == (200 if status == 303 else 401)


def test_a_sign_in_ends_only_where_it_began_and_only_once(office):
    with office.client() as client, office.client() as other:
        callback = authorize(client, "/fleet?team=web", COLLEAGUE)
        other.get("/")
        assert other.get(callback).status_code == 400
        assert client.get(callback.replace("state=", "state=x")).status_code == 400
        assert client.get(callback).headers["location"] == "/fleet?team=web"
        assert client.get(callback).status_code == 400
        other.cookies.update(client.cookies)
        assert client.post("/auth/sign-out", headers={"sec-fetch-site": "cross-site"}).status_code == 403
        assert other.get("/api/usage").status_code == 200
        client.post("/auth/sign-out")
        assert other.get("/api/usage").status_code == 401


def test_an_id_token_for_another_nonce_is_refused(office):
    with office.client() as client:
        asked = httpx.URL(client.get("/").headers["location"]).copy_set_param("nonce", "another")
        assert client.get(authorize(client, asked, COLLEAGUE)).status_code == 502
        assert client.get("/api/usage").status_code == 401


def test_a_colleague_is_refused_text_by_page_and_by_api(office):
    private, before = office.private_views(), logged(office)
    assert private.keys() == {view.__name__ for view in views.DETAILS}
    for view, query in private.items():
        for path in paths(view):
            assert PRIVATE in office.visitor(OWNER_LOGIN).get(path, params=query).raise_for_status().text
            refused = office.visitor(COLLEAGUE).get(path, params=query | {"text": "all"})
            as_own = {name: value.replace(ALIAS, COLLEAGUE) for name, value in query.items()}
            missed = office.visitor(COLLEAGUE).get(path, params=as_own)
            assert (refused.status_code, missed.status_code) == (403, 404)
            assert PRIVATE not in refused.text + missed.text
    assert logged(office) == before


def test_lists_hold_no_text_of_others(office):
    for login, text in ((COLLEAGUE, "all"), (ADMIN, "")):
        for path in (path for view in LISTS for path in paths(view)):
            answer = office.visitor(login).get(path, params={"q": "onerror=alert", "text": text})
            assert PRIVATE not in answer.raise_for_status().text
    for by in queries.GROUPS:
        assert PRIVATE not in json.dumps(office.api(COLLEAGUE, "usage", by=by))
    for view in ("sessions", "search", "prompts", "fleet"):
        assert PRIVATE in json.dumps(office.api(OWNER_LOGIN, view, q="onerror=alert", user=OWNER) | {"q": ""})
    own, seen = (
        {r["id"]: r for r in office.api(who, "sessions")["live"]} for who in (OWNER_LOGIN, COLLEAGUE)
    )
    assert own[FORK]["forked_from"] == SESSION and "forked_from" not in seen[FORK]
    assert seen[SESSION]["state"] == "waiting" and seen[SESSION]["calls"] == own[SESSION]["calls"] == 5


def test_each_read_by_an_admin_is_logged(office):
    for view, query in office.private_views().items():
        for path in paths(view):
            before = len(logged(office))
            assert PRIVATE in office.visitor(ADMIN).get(path, params=query).raise_for_status().text
            assert len(logged(office)) == before + 1 + (view == "diff")
    for view in ("sessions", "search", "prompts", "fleet"):
        assert PRIVATE in json.dumps(office.api(ADMIN, view, text="all", q="onerror=alert"))
    reads = logged(office)
    for what in ("session", "call", "item", "record", "titles", "search"):
        assert (ADMIN, ALIAS, what, SESSION) in reads
    assert {"prompt", "prompts", "drift"} <= {what for _, user, what, _ in reads if user == ALIAS}
    assert ADMIN not in {user for _, user, _, _ in reads}
    office.api(ADMIN, "sessions", text="all")  # as the live list does every few seconds
    assert len(logged(office)) == len(reads)
    for login, user in ((OWNER_LOGIN, ALIAS), (COLLEAGUE, COLLEAGUE)):
        assert {row["user_id"] for row in office.api(login, "reads")["reads"]} == {user}


def test_a_read_that_cannot_be_logged_is_not_served(office):
    office.rows("ALTER TABLE admin_reads RENAME TO unwritable")
    try:
        answer = office.visitor(ADMIN).get("/api/session", params={"user": ALIAS, "id": SESSION})
    finally:
        office.rows("ALTER TABLE unwritable RENAME TO admin_reads")
    assert answer.status_code >= 500 and PRIVATE not in answer.text


def test_a_change_of_rights_holds_at_once(office):
    people, query = office.laptop.home / "people.toml", {"user": ALIAS, "id": SESSION}
    admin = office.visitor(ADMIN)
    try:
        people.write_text(team.PEOPLE.replace("admin = true", ""), "utf-8")
        assert admin.get("/session", params=query).status_code == 403
        people.write_text("[broken", "utf-8")
        assert admin.get("/session", params=query).status_code == 503
    finally:
        people.write_text(team.PEOPLE, "utf-8")


def test_totals_equal_the_command_lines(office):
    yesterday = str(datetime.now(UTC).date() - timedelta(1))
    for query in (
        {"by": "user"},
        {"by": "day", "tz": "Asia/Kolkata", "since": yesterday},
        {"by": "model", "team": "web"},
    ):
        printed = office.command("usage", *(f"--{name}={value}" for name, value in query.items()))
        shown = office.api(COLLEAGUE, "usage", days="all", **query)
        assert printed and [row | {"time_zone": shown["zone"]} for row in shown["rows"]] == printed
        for rows in (printed, shown["days"]):
            assert sum(row["cost_usd"] for row in rows) == pytest.approx(shown["total"]["cost_usd"], abs=1e-9)
        page = office.visitor(COLLEAGUE).get("/", params=query | {"days": "all"}).text
        assert f"${shown['total']['cost_usd']:,.2f}</dd>" in page
    assert office.api(COLLEAGUE, "cache", days="all")["causes"] == office.command("cache", "--totals") != []
    costs = {row["id"]: row["cost_usd"] for row in office.api(COLLEAGUE, "sessions")["sessions"]}
    assert costs == {row["id"]: row["cost_usd"] for row in office.command("sessions", "--limit=50")}


def test_the_raw_record_is_the_exchange_or_the_transcripts_lines(office):
    with office.database() as db:
        entries = json.loads("".join(har(db, ALIAS)))["log"]["entries"]
    assert len(entries) == 6
    for entry in entries:
        assert office.api(OWNER_LOGIN, "raw", user=ALIAS, id=entry["_record"])["exchange"] == entry
    item = office.rows("SELECT * FROM items WHERE user_id = ? AND kind = 'prompt'", IMPORTER)[0]
    query = {"user": IMPORTER, "id": item["record_id"]}
    lines = office.api(IMPORTER, "raw", **query)["body"].splitlines()
    assert json.loads(lines[0])["message"]["content"][0]["text"] == item["text"]
    assert item["text"] in office.visitor(IMPORTER).get("/raw", params=query).text


def test_the_fleet_has_every_machine(office):
    machines = {row["user_id"]: row for row in office.api(COLLEAGUE, "fleet")["machines"]}
    assert len(machines) == 9
    imported, gappy = machines[IMPORTER], machines["dev-04@example.com"]
    assert (imported["sources"], imported["turnlog_version"], imported["gaps"]) == (
        ["transcript"],
        None,
        None,
    )
    assert imported["lag_s"] > 3600 > gappy["lag_s"] > 0
    assert (gappy["gaps"], gappy["clients"], gappy["host"]) == (2, {"claude-code": "2.1.340"}, "laptop-04")
    assert {user for user, row in machines.items() if row["drift"]} == {"dev-06@example.com", ALIAS}


def test_rate_limits_are_each_users_latest(office):
    shown = office.api(COLLEAGUE, "limits")
    readings = {row["user_id"]: row["windows"] for row in shown["readings"]}
    query = "SELECT rate_limits FROM calls WHERE user_id = ? ORDER BY started_at DESC LIMIT 1"
    percent = office.rows(query, COLLEAGUE)[0]["rate_limits"]["x-codex-primary-used-percent"]
    assert [(each["name"], each["used"]) for each in readings[COLLEAGUE]] == [("5h", int(percent) / 100)]
    assert IMPORTER not in readings
    assert [row["calls"] for row in shown["throttled"] if row["user_id"] == ALIAS] == [1]


def test_a_bad_address_gets_its_cause(office):
    for path, status, cause in (
        ("/?by=colour", 400, "colour"),
        ("/?team=nobody", 400, "nobody"),
        ("/?tz=Mars/Base", 400, "time zone"),
        ("/?since=0001-01-01", 400, "since"),
        ("/sessions?page=0", 400, "page"),
        ("/cache?days=-1", 400, "days"),
        ("/session", 400, "user"),
        (f"/raw?user={COLLEAGUE}&id=a:{'9' * 19}", 404, "record"),
        (f"/session?user={COLLEAGUE}&id=%00", 404, "session"),
        ("/nowhere", 404, "page"),
        ("/?days=99999&user=%00&by=label:x&measure=tokens", 200, "No calls"),
        ("/?since=1900-01-01&until=8999-01-01&by=day", 200, "all calls"),
    ):
        answer = office.visitor(COLLEAGUE).get(path)
        assert (answer.status_code, cause in answer.text) == (status, True), path


def test_locally_it_needs_its_token_and_its_own_host_name(embedded):
    with (
        served(embedded, "dashboard", "--port", 0) as local,
        httpx.Client(base_url=local.origin, trust_env=False, timeout=60) as client,
    ):
        assert local.origin.startswith("http://127.0.0.1:")
        for path in ("/", "/api/usage", "/?token=wrong", "/?token=é"):
            assert client.get(path).status_code == 401
        bearer = {"authorization": f"Bearer {local.token}"}
        for host, status in (
            ("localhost:1", 200),
            ("[::1]:1", 200),
            ("127.0.0.1.invalid", 421),
            ("a@localhost", 421),
        ):
            assert client.get("/api/usage", headers=bearer | {"host": host}).status_code == status
        entered = client.get("/fleet", params={"token": local.token, "user": "x"})
        base = httpx.URL(local.origin).path
        assert entered.headers["location"] == f"{base}/fleet?user=x"
        assert f"Path={base}/;" in entered.headers["set-cookie"]
        plain = local.origin.removesuffix(base)
        assert client.get(f"{plain}/api/usage", headers=bearer).status_code == 200
        assert client.get(f"{plain}/?token={local.token}").headers["location"] == f"{base}/"
        assert (
            "HttpOnly" in entered.headers["set-cookie"] and local.token not in entered.headers["set-cookie"]
        )
        for view in LISTS:  # with nothing recorded
            page = client.get(paths(view)[0]).raise_for_status()
            assert "default-src 'none'" in page.headers["content-security-policy"]
        assert client.get("/api/usage", headers={"sec-fetch-site": "same-site"}).status_code == 403


def test_it_refuses_to_start_unsafely(embedded):
    oidc = {"TURNLOG_OIDC_CLIENT_ID": "turnlog", "TURNLOG_OIDC_ISSUER": "https://127.0.0.1"}
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so that it cannot listen, whatever it decides
        for host, settings, cause in (
            ("0.0.0.0", {}, "beyond loopback"),
            ("0.0.0.0", oidc, "dashboard_url"),
            ("0.0.0.0", oidc | {"TURNLOG_DASHBOARD_URL": "http://turnlog.invalid"}, "https://"),
            ("127.0.0.1", {}, "--port"),
        ):
            port = taken.getsockname()[1]
            done = embedded.run("dashboard", "--host", host, "--port", port, env=settings, check=False)
            assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)
HOUR_ON = NOON + timedelta(hours=1)


def prefixed(pattern, **values):
    return {pattern.format(name): str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("limits", "name"),
    [
        (prefixed("anthropic-ratelimit-unified-5h-{}", utilization=0.25, reset=HOUR_ON.timestamp()), "5h"),
        (
            prefixed("anthropic-ratelimit-tokens-{}", limit=80, remaining=60, reset="2027-01-02T13:00:00Z"),
            "tokens",
        ),
        (prefixed("x-ratelimit-{}-requests", limit=4, remaining=3, reset="59m59s1000ms"), "requests"),
        (
            {
                "rate_limits": {
                    "primary": {"used_percent": 25, "window_minutes": 10080, "reset_at": 1798894800}
                }
            },
            "7d",
        ),
    ],
)
def test_each_providers_rate_limits_are_read(limits, name):
    assert windows(limits, NOON, NOON) == [{"name": name, "used": 0.25, "resets_at": HOUR_ON, "over": False}]
    assert windows(limits, NOON, HOUR_ON)[0]["over"]
    assert windows(dict.fromkeys(limits, "nan"), NOON, NOON) == []


@pytest.mark.parametrize(
    ("cost", "unpriced", "lower_bound", "said"),
    [
        (0, 2, False, "unknown"),
        (3, 1, False, "≥ $3.00"),
        (3, 0, True, "≥ $3.00"),
        (0.004, 0, False, "$0.0040"),
    ],
)
def test_an_unknown_price_is_never_zero(cost, unpriced, lower_bound, said):
    total = {"calls": 2, "cost_usd": cost, "unpriced_calls": unpriced, "lower_bound": lower_bound}
    assert words.cost(total) == said
