"""A team's dashboard behind a real OpenID provider, on the demo's data and one hostile session."""

import contextlib
import json
import random
import ssl
import time

import httpx
import oidc_provider
from browser import served
from harness import Turnlog
from local_process import free_ports
from tape import fold

from turnlog.cli import demo_team
from turnlog.cli.demo_clients import Claude
from turnlog.cli.demo_machine import Machine
from turnlog.sinks.database import open_embedded
from turnlog.sinks.postgres import Postgres
from turnlog.topics.settings import Settings

ADMIN, COLLEAGUE, IMPORTER = "dev-01@example.com", "dev-03@example.com", "dev-08@example.com"
OWNER, ALIAS, OWNER_LOGIN = "dev-09@example.com", "dev 09 & <co>", "Nine@sso.example.com"
SESSION, FORK = "hostile-session", "hostile-fork"
MARKUP = "\"'></pre></title></svg><img id=injected src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}"
PRIVATE = "quokka"  # it is in every text of the hostile session, and in nothing that is shared
TEXT = f"{PRIVATE} {MARKUP}"
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # it trusts nothing, and spares loading the authorities
PEOPLE = f"""{demo_team.people_file()}
["{OWNER}"]
aliases = ["{ALIAS}"]
sign_in = ["{OWNER_LOGIN}"]
team = "web"
"""


def hostile(now):
    """Markup is in every field that a client or a provider can fill."""
    machine = Machine(ALIAS, MARKUP, random.Random(0))
    machine.sit_down(now - 300, "storefront", MARKUP, work=MARKUP)
    thread = Claude(machine, SESSION, MARKUP, f"# {TEXT}\nOld {TEXT}", "2.1.358")
    thread.tools += (TEXT,)
    thread.prompt(TEXT)
    thread.result(thread.answer(TEXT, (TEXT, {"command": TEXT}))[0], TEXT + " long" * 2000, failed=True)
    thread.system = f"# {TEXT}\nNew {TEXT}"
    calls = thread.answer(
        TEXT, ("Skill", {"skill": TEXT}), ("Agent", {"subagent_type": TEXT, "prompt": TEXT})
    )
    (child := thread.subagent()).prompt(TEXT)
    child.answer(TEXT)
    for call in calls:
        thread.result(call, TEXT)
    thread._exchange([{"type": "error", "error": {"message": TEXT}}], 429)
    thread.answer(TEXT)
    machine.hook(SESSION, "claude-code", TEXT)  # an unknown hook is drift
    machine.hook(SESSION, "claude-code", "PermissionRequest", tool_name="Bash", tool_input={"command": TEXT})
    thread.session = FORK
    thread.prompt(f"Go on, {PRIVATE}.")
    thread.answer(TEXT)
    return machine.messages


def records():
    now = time.time()
    return [*demo_team.synthetic_team(now, days=3).values(), hostile(now)]


class Office:
    def __init__(self, laptop, origin):
        self.laptop, self.origin, self._visitors = laptop, origin, {}

    def database(self):
        url = self.laptop.env.get("TURNLOG_DATABASE_URL")
        return contextlib.closing(Postgres(url) if url else open_embedded(Settings(self.laptop.env)))

    def rows(self, query, *values):
        with self.database() as db:
            return db.rows(query, values)

    def client(self):
        return httpx.Client(base_url=self.origin, trust_env=False, timeout=60, verify=NO_TLS)

    def sign_in(self, client, login, path="/"):
        return client.get(oidc_provider.authorize(client, path, login))

    def visitor(self, login):
        if login not in self._visitors:
            client = self._visitors[login] = self.client()
            assert self.sign_in(client, login).status_code == 303
        return self._visitors[login]

    def api(self, login, view, **query):
        return self.visitor(login).get(f"/api/{view}", params=query).raise_for_status().json()

    def command(self, *words):
        return [json.loads(line) for line in self.laptop.run(*words, "--json").stdout.splitlines()]

    def private_views(self):
        """The parameters of each view of the hostile session's text."""
        query = "SELECT * FROM {} WHERE session_id = ? ORDER BY {}"
        calls = self.rows(query.format("calls", "started_at"), SESSION)
        item = self.rows(query.format("items", "size DESC"), SESSION)[0]
        ids = {
            "session": SESSION,
            "call": calls[-2]["id"],
            "item": item["id"],
            "raw": calls[-1]["record_id"],
            "prompt": calls[0]["system_id"],
        }
        sides = {"old": f"{calls[0]['system_id']}:{ALIAS}", "new": f"{calls[1]['system_id']}:{ALIAS}"}
        return {view: {"user": ALIAS, "id": each} for view, each in ids.items()} | {"diff": sides}


@contextlib.contextmanager
def office(folder, postgres=None):
    """On SQLite, unless it is given the server. The provider is at 127.0.0.1, which is another site."""
    (port,) = free_ports(1)
    origin = f"http://localhost:{port}"
    with contextlib.ExitStack() as stack:
        settings = stack.enter_context(oidc_provider.running(origin))
        settings |= {"TURNLOG_DASHBOARD_URL": origin, "TURNLOG_OIDC_DOMAINS": "staff.example.com"}
        if postgres:
            settings["TURNLOG_DATABASE_URL"] = postgres.create_database(name := f"office_{port}")
            stack.callback(postgres.drop_database, name)
        made = Office(Turnlog(folder, **settings), origin)
        Settings(made.laptop.env).private_file("people.toml").write_text(PEOPLE, "utf-8")
        with made.database() as db:
            fold(records(), db=db)
        stack.enter_context(served(made.laptop, "dashboard", "--port", port))
        yield made
