import json
import os
from pathlib import Path

import pytest

from turnlog.proxy_edge import claude, codex, launch, network, windows
from turnlog.proxy_edge.routes import FIRST_PARTY, PROVIDERS, Routes, is_model_exchange
from turnlog.topics.errors import UserError

PORT = 4000
EDGE = f"http://127.0.0.1:{PORT}"
CHATGPT = {"chatgpt-account-id"}
GATEWAY = "https://gateway.test/team"


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Writes a file below a fresh home folder, whose `shop` is the working directory."""
    (tmp_path / "shop").mkdir()
    monkeypatch.chdir(tmp_path / "shop")
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(claude, "MANAGED_FOLDER", tmp_path / "managed")
    monkeypatch.setattr(codex, "SYSTEM_FOLDER", tmp_path / "system")

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


def base_url(url, **more):
    return {"env": {"ANTHROPIC_BASE_URL": url, **more}}


def reached(routes, base, path="", headers=()):
    assert base.startswith(routes.origin)
    return routes.url(base.removeprefix(routes.origin) + path, headers)


@pytest.mark.parametrize(
    ("target", "headers", "url"),
    [
        ("/v1/messages?beta=true", (), "https://api.anthropic.com/v1/messages?beta=true"),
        ("/v1/models", {"anthropic-version"}, "https://api.anthropic.com/v1/models"),
        ("/v1/models", (), "https://api.openai.com/v1/models"),
        ("/v1/responses", CHATGPT, "https://chatgpt.com/backend-api/codex/responses"),
        ("/anthropic/v1/models", (), "https://api.anthropic.com/v1/models"),
        ("/openai/v1/responses", {"x-api-key"}, "https://api.openai.com/v1/responses"),
        ("/anthropic.other.test/", {"x-api-key"}, "https://api.anthropic.com/anthropic.other.test/"),
        ("//other.test/", {"x-api-key"}, "https://api.anthropic.com//other.test/"),
    ],
)
def test_with_nothing_configured_the_request_chooses_a_provider(target, headers, url):
    assert Routes(PORT, {}).url(target, headers) == url


def test_a_configured_upstream_wins_and_keeps_its_path_and_query():
    routes = Routes(PORT, {"OPENAI_BASE_URL": f"{GATEWAY}/?version=1"})
    assert routes.url("/v1/responses?a=b", CHATGPT) == f"{GATEWAY}/responses?version=1&a=b"


def test_every_variable_leads_to_the_edge_and_keeps_its_own_upstream():
    routes = Routes(PORT, {"ANTHROPIC_BASE_URL": GATEWAY, "CLAUDE_API_BASE": "https://other.test"})
    assert {name: reached(routes, url) for name, url in routes.base_urls.items()} == {
        **dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"], GATEWAY),
        **dict.fromkeys(["CLAUDE_BASE_URL", "CLAUDE_CODE_BASE_URL"], GATEWAY),
        **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], "https://api.openai.com/v1"),
        "CLAUDE_API_BASE": "https://other.test",
    }
    assert routes.base_urls["OPENAI_BASE_URL"].endswith("/v1")


def test_inner_launches_go_straight_to_the_real_upstreams():
    outer = Routes(PORT, {"ANTHROPIC_BASE_URL": GATEWAY})
    inner = Routes(PORT + 2, Routes(PORT + 1, outer.variables()).variables())
    for target in ("/v1/messages", "/v1/responses"):
        assert inner.url(target, CHATGPT) == outer.url(target, CHATGPT)


@pytest.mark.parametrize(
    "url", ["gateway.test", "ftp://a", "http://me:secret@a:x", f"http://localhost:{PORT}"]
)
def test_an_unusable_upstream_is_fatal_and_is_not_quoted(url):
    with pytest.raises(UserError, match="OPENAI_BASE_URL") as raised:
        Routes(PORT, {"OPENAI_BASE_URL": url})
    assert url not in str(raised.value)


@pytest.mark.parametrize(
    ("method", "path", "socket", "recorded"),
    [
        ("POST", "/v1/messages?beta=true", False, True),
        ("POST", "/responses/compact", False, True),
        ("POST", "/chat/completions", False, True),
        ("GET", "/realtime?model=m", True, True),
        ("GET", "/responses", False, False),
        ("POST", "/files?next=/messages", False, False),
        ("GET", "/messages", True, False),
    ],
)
def test_only_model_exchanges_are_recorded(method, path, socket, recorded):
    assert is_model_exchange(method, GATEWAY + path, socket=socket) is recorded


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "127.0.0.1", True),
        ("", "localhost", True),
        ("", "api.corp.test", False),
        ("a, *.corp.test", "api.corp.test", True),
        ("corp.test", "notcorp.test", False),
        ("corp.test:443", "corp.test", True),
        ("corp.test:8443", "corp.test", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("*", "corp.test", True),
    ],
)
def test_no_proxy(no_proxy, host, direct):
    proxy = network.proxy_for({"HTTPS_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy}, "https", host, 443)
    assert proxy == (None if direct else "http://proxy.test:3128")


def test_a_child_behind_a_proxy_reaches_the_edge_directly():
    exempt = network.direct_to_edge({"HTTPS_PROXY": "http://proxy.test", "NO_PROXY": "corp.test"})
    assert exempt == dict.fromkeys(["NO_PROXY", "no_proxy"], "corp.test,127.0.0.1")
    assert network.direct_to_edge({}) == {}


def claude_upstream(plan):
    """Where a call ends up, given that `--settings` beats the environment."""
    passed = json.loads(Path(plan.scratch).read_text())["env"] if plan.scratch else {}
    return reached(plan.routes, (plan.environ | passed)["ANTHROPIC_BASE_URL"])


def test_claude_keeps_its_arguments_when_the_environment_is_enough(write):
    arguments = ["--settings", str(write("own.json", {"model": "m"})), "-p", "--", "--bg"]
    plan = claude.plan(arguments, {"ANTHROPIC_BASE_URL": GATEWAY}, PORT)
    assert (plan.arguments, plan.notice, claude_upstream(plan)) == (arguments, "", GATEWAY)
    assert plan.environ["CLAUDE_CODE_GATEWAY_HINT_HEADERS"] == "1"


def test_each_of_claudes_settings_files_beats_those_before_it(write):
    files = [".claude.json", ".claude/settings.json"]
    for number, name in enumerate([*files, "shop/.claude/settings.json", "shop/.claude/settings.local.json"]):
        write(name, base_url(f"{GATEWAY}/{number}"))
        plan = claude.plan(["-p"], {"ANTHROPIC_BASE_URL": GATEWAY}, PORT)
        assert plan.arguments == ["--settings", plan.scratch, "-p"]
        assert claude_upstream(plan) == f"{GATEWAY}/{number}"
    assert claude_upstream(claude.plan(["-p", "--setting-sources=user"], {}, PORT)) == f"{GATEWAY}/1"
    assert "settings.local.json sets" in claude.bypass_of_variables({})


def test_the_users_own_settings_are_merged_in_a_private_file():
    own = base_url(GATEWAY, ANTHROPIC_API_KEY="secret") | {"model": "m"}
    plan = claude.plan(["-p", f"--settings={json.dumps(own)}", "hi"], {}, PORT)
    assert (plan.arguments, claude_upstream(plan)) == (["-p", "--settings", plan.scratch, "hi"], GATEWAY)
    own["env"]["ANTHROPIC_BASE_URL"] = f"{EDGE}/anthropic"
    assert json.loads(Path(plan.scratch).read_text()) == own
    assert os.name == "nt" or Path(plan.scratch).stat().st_mode & 0o077 == 0


def test_permission_rules_still_name_the_same_files(write):
    path = write("own/s.json", base_url(GATEWAY) | {"permissions": {"deny": ["Read(/a)", "Read(//b)"]}})
    plan = claude.plan(["--settings", str(path)], {}, PORT)
    relative, absolute = json.loads(Path(plan.scratch).read_text())["permissions"]["deny"]
    assert (relative[:7], relative[-7:], absolute) == ("Read(//", "/own/a)", "Read(//b)")


def test_a_proxy_in_claudes_settings_serves_the_edge_and_not_the_way_to_it(write):
    write(".claude/settings.json", {"env": {"HTTP_PROXY": "http://proxy.test", "NO_PROXY": "corp.test"}})
    plan = claude.plan([], {}, PORT)
    assert network.proxy_for(plan.network, "https", "api.anthropic.com", 443) == "http://proxy.test"
    assert json.loads(Path(plan.scratch).read_text()) == {"env": {"NO_PROXY": "corp.test,127.0.0.1"}}


def test_a_project_chooses_the_upstream_only_once_it_is_trusted(write, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    write("shop/.claude/settings.json", base_url(GATEWAY))
    assert claude.plan([], {}, PORT).routes is None
    write(".claude.json", {"projects": {Path.cwd().as_posix(): {"hasTrustDialogAccepted": True}}})
    assert claude_upstream(claude.plan([], {}, PORT)) == GATEWAY


CUSTOM = f'model_provider = "corp"\n[model_providers.corp]\nbase_url = "{GATEWAY}"'
CONFIGURED = f'openai_base_url = "{GATEWAY}"'
MANAGED = ".codex/managed_config.toml" if os.name == "nt" else "system/managed_config.toml"


@pytest.mark.parametrize(
    ("client", "words", "environ", "files", "notice"),
    [
        (claude, "", {"CLAUDE_CODE_USE_BEDROCK": "1"}, {}, "Bedrock"),
        (claude, "", {}, {".claude/settings.json": {"env": {"CLAUDE_CODE_USE_VERTEX": True}}}, "Vertex"),
        (claude, "", {}, {"managed/managed-settings.d/a.json": base_url(GATEWAY)}, "managed settings"),
        (claude, "", {"HTTPS_PROXY": "socks5://proxy.test"}, {}, "SOCKS"),
        (claude, "--bg hi", {}, {}, "background"),
        (claude, "--settings missing.json", {}, {}, "--settings"),
        (claude, "logs 1", {}, {".claude/settings.json": base_url(GATEWAY)}, ""),
        (codex, "--remote=ws://host.test", {}, {}, "--remote"),
        (codex, "exec --oss", {}, {}, "--oss"),
        (codex, "-c model_provider=ollama", {}, {}, "ollama"),
        (codex, "-m m app-server daemon start", {}, {}, "daemon"),
        (codex, "", {}, {".codex/config.toml": "not toml"}, "cannot be read"),
        (codex, "", {}, {MANAGED: CONFIGURED}, "managed_config.toml"),
        (codex, "", {}, {".codex/.env": "HTTP_PROXY=http://proxy.test\nNO_PROXY=a"}, "NO_PROXY"),
        (codex, "sandbox sh -c ls", {}, {}, ""),
    ],
)
def test_a_client_that_cannot_be_routed_runs_untouched(write, client, words, environ, files, notice):
    for name, content in files.items():
        write(name, content)
    plan = client.plan(words.split(), environ, PORT)
    assert (plan.arguments, plan.environ, plan.routes) == (words.split(), environ, None)
    assert notice in plan.notice and bool(notice) == bool(plan.notice)


@pytest.mark.parametrize(
    ("words", "files", "key"),
    [
        ([], {".codex/config.toml": CONFIGURED}, "openai_base_url"),
        ([], {"system/config.toml": CONFIGURED}, "openai_base_url"),
        (["exec", "-c", CONFIGURED], {".codex/config.toml": 'openai_base_url = "x"'}, "openai_base_url"),
        ([f"--config=openai_base_url={GATEWAY}"], {}, "openai_base_url"),
        (["-pwork"], {".codex/work.config.toml": CUSTOM}, "model_providers.corp.base_url"),
        (["-p", "old"], {".codex/config.toml": f"[profiles.old]\n{CONFIGURED}"}, "openai_base_url"),
    ],
)
def test_codexs_configured_gateway_stays_the_upstream(write, words, files, key):
    for name, content in files.items():
        write(name, content)
    plan = codex.plan(words, {"OPENAI_BASE_URL": "https://ignored.test"}, PORT)
    assert f"{key}={EDGE}/codex/v1" in plan.arguments
    assert {plan.routes.url("/codex/v1/responses", h) for h in ((), CHATGPT)} == {f"{GATEWAY}/responses"}


def test_codex_never_sends_a_chatgpt_login_to_openai_base_url():
    routes = codex.plan([], {"OPENAI_BASE_URL": GATEWAY}, PORT).routes
    assert routes.url("/codex/v1/responses", ()) == f"{GATEWAY}/responses"
    assert routes.url("/codex/v1/responses", CHATGPT) == "https://chatgpt.com/backend-api/codex/responses"


@pytest.mark.parametrize(
    "words", ["@ exec login", "exec resume -c a=1 @ --last", "-c a=1 exec -cb=2 @ hi", "@ exec -- -c a=1"]
)
def test_codexs_override_follows_the_users_last_one(words):
    expected = words.replace("@", f"-c openai_base_url={EDGE}/codex/v1").split()
    assert codex.plan(words.replace("@", "").split(), {}, PORT).arguments == expected


@pytest.mark.parametrize("target", ["codex.js", "claude.exe"])
def test_an_npm_launcher_is_started_without_cmd(write, monkeypatch, target):
    launcher = write("npm/tool.cmd", rf'endLocal & "%_prog%"  "%dp0%\node_modules\{target}" %*')
    program, node = write(f"npm/node_modules/{target}", ""), write("npm/node.exe", "")
    monkeypatch.setattr("shutil.which", {"tool": str(launcher)}.get)
    prompt = 'say "%PATH%" & exit\n'
    runner = [str(node)] if target.endswith(".js") else []
    assert windows.command_line(["tool", prompt]) == [*runner, str(program), prompt]


def test_another_batch_file_gets_quoted_words_or_does_not_start(write, monkeypatch):
    script = write("tool.bat", "@other %*")
    monkeypatch.setattr("shutil.which", {"tool": str(script)}.get)
    assert windows.command_line(["tool", "a & b", "c\\"]).endswith(f' /s /c ""{script}" "a & b" "c\\\\""')
    for word in ('"', "%PATH%", "!x!", "a\nb"):
        with pytest.raises(UserError):
            windows.command_line(["tool", word])
    with pytest.raises(FileNotFoundError):
        windows.command_line(["missing"])


ANTHROPIC, OPENAI = (set(provider.variables) for provider in PROVIDERS.values())


def run_plan(words="app", environ=(), port=PORT):
    program, *arguments = words.split()
    return launch._plan_command(program, arguments, dict(environ), port)


def routed_variables(plan):
    return plan.environ.keys() & (ANTHROPIC | OPENAI)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("shop/.env", "app"),
        ("shop/.env.local", "app"),
        (".env", "app"),
        ("shop/api/.env", "python api/main.py"),
        ("shop/prod.env", "node --env-file=prod.env"),
        ("shop/.env.staging", "uv run --env-file .env.staging"),
    ],
)
def test_a_gateway_in_a_dotenv_is_neither_beaten_nor_obeyed(write, file, words):
    write("shop/api/main.py", "")
    path = write(file, f"export OPENAI_BASE_URL='{GATEWAY}'\nANTHROPIC_BASE_URL=\nOTHER=1")
    plan = run_plan(words)
    assert routed_variables(plan) == ANTHROPIC
    assert f"{path.name} sets OPENAI_BASE_URL" in plan.notice and GATEWAY not in repr(plan)
    plan = run_plan(words, {"OPENAI_BASE_URL": "https://own.test"})
    assert (reached(plan.routes, plan.environ["OPENAI_BASE_URL"]), plan.notice) == ("https://own.test", "")


def test_an_inner_launch_takes_the_outer_edge_out_of_a_dotenvs_way(write):
    outer = run_plan()
    write("shop/.env", f"OPENAI_API_BASE={GATEWAY}")
    assert routed_variables(run_plan("app", outer.environ, PORT + 1)) == ANTHROPIC


def test_a_dotenv_leaves_the_agent_routed_and_its_programs_alone(write):
    write("other/.env", f"OPENAI_BASE_URL={GATEWAY}\nANTHROPIC_BASE_URL={GATEWAY}")
    plan = codex.plan(["-C", "../other"], {}, PORT)
    assert (routed_variables(plan), plan.arguments[1]) == (set(), f"openai_base_url={EDGE}/codex/v1")
    os.chdir("../other")
    plan = claude.plan([], {}, PORT)
    assert routed_variables(plan) == {"ANTHROPIC_BASE_URL"} and ".env" in plan.notice
    assert claude_upstream(plan) == "https://api.anthropic.com"


@pytest.mark.parametrize("alias", sorted((ANTHROPIC | OPENAI) - {"ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"}))
def test_an_alias_is_the_upstream_of_that_alias_alone(alias):
    environ = {alias: GATEWAY}
    assert claude_upstream(claude.plan([], environ, PORT)) == "https://api.anthropic.com"
    assert codex.plan([], environ, PORT).routes.url("/codex/v1", ()) == "https://api.openai.com/v1"
    # A client may read both, in either order, so the provider's other variables stay unset.
    plan = run_plan("app", environ)
    assert routed_variables(plan) == {alias} | (ANTHROPIC if alias in OPENAI else OPENAI)
    assert reached(plan.routes, plan.environ[alias]) == GATEWAY and alias in plan.notice


@pytest.mark.parametrize(
    ("environ", "settings", "value"),
    [
        ({}, {}, "1"),
        ({"ANTHROPIC_BASE_URL": "https://api.anthropic.com/"}, {}, "1"),
        ({"ANTHROPIC_BASE_URL": "https://api.anthropic.com.gateway.test"}, {}, None),
        ({"ANTHROPIC_BASE_URL": GATEWAY}, {}, None),
        ({}, base_url(GATEWAY), None),
        ({"CLAUDE_CODE_USE_BEDROCK": "1"}, {}, None),
        ({FIRST_PARTY: "0"}, {}, "0"),
        ({FIRST_PARTY: "1", "ANTHROPIC_BASE_URL": GATEWAY}, {}, "1"),
    ],
)
def test_claude_is_told_when_the_edge_leads_to_anthropic(write, environ, settings, value):
    outer = run_plan("app", environ).environ
    write(".claude/settings.json", settings)
    for start in (environ, outer):
        for plan in (claude.plan(["-p"], start, PORT + 1), run_plan("app", start, PORT + 1)):
            assert plan.environ.get(FIRST_PARTY) == value


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("/team/v2/messages?a=%2f#b", "/anthropic/v2/messages?a=%2f#b"),
        ("HTTPS://Gateway.test:443/team/v2?key=k&a=1", "/anthropic/v2?a=1"),
        ("messages/", "/anthropic/v1/messages/"),
        ("/team-2/v1", "https://gateway.test/team-2/v1"),
        ("/team/../login", "https://gateway.test/login"),
        ("http://gateway.test/team/v1", "http://gateway.test/team/v1"),
        ("//other.test/team/v1", "https://other.test/team/v1"),
        ("http://[bad", "http://[bad"),
    ],
)
def test_a_redirect_below_the_upstream_leads_back_to_the_edge(location, expected):
    routes = Routes(PORT, {"ANTHROPIC_BASE_URL": "https://me:secret@gateway.test/team?key=k"})
    assert routes.location(location, "/anthropic/v1/messages", ()) == expected
