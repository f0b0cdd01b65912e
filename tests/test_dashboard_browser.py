"""The dashboard in Chromium. These tests share one browser, which must not outlive this module."""

import random
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode, urlsplit

import office as team
import pytest
from browser import chromium, served
from crowd import spool
from office import ADMIN, ALIAS, COLLEAGUE, MARKUP, OWNER_LOGIN, PRIVATE, SESSION
from playwright.sync_api import expect

from turnlog.cli.demo_clients import Claude
from turnlog.cli.demo_machine import Machine
from turnlog.dashboard import views

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def office(tmp_path_factory, postgres):
    with team.office(tmp_path_factory.mktemp("office"), postgres) as made:
        yield made


@pytest.fixture
def page(browser):
    """It fails its test on a script error, a dialog, a breach of the CSP, or a request beyond loopback."""
    faults = []

    def said(message):
        if message.type == "error" and not re.search(r"status of 40[0134]|fonts\.", message.text):
            faults.append(message.text)

    def asked(request):
        is_providers_font = (
            "/interaction/" in page.url and request.resource_type == "stylesheet"
        )  # it is blocked
        if not (re.match(r"http://(localhost|127\.0\.0\.1):", request.url) or is_providers_font):
            faults.append(request.url)

    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("console", said)
        page.on("request", asked)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield page
    assert faults == []


def sign_in(page, url, login):
    page.goto(url)
    page.fill("[name=login]", login)
    page.fill("[name=password]", "any")
    page.get_by_role("button", name="Sign-in").click()
    page.get_by_role("button", name="Continue").click()
    page.wait_for_url(url)


def follow(page, target, heading):
    """By keyboard."""
    with page.expect_navigation():
        target.first.press("Enter")
    expect(page.locator("h1")).to_contain_text(heading)


def background(page):
    return page.evaluate("getComputedStyle(document.body).backgroundColor")


def test_every_page_of_the_demo_is_reached_by_keyboard(page, embedded):
    def go(key, heading):
        with page.expect_navigation():
            page.keyboard.type(f"g{key}")
        expect(page.locator("h1")).to_have_text(heading)

    def link(name):
        return page.locator("main").get_by_role("link", name=name)

    seen = set()
    page.on("load", lambda _: seen.add(urlsplit(page.url).path.rpartition("/")[2] or "usage"))
    with served(embedded, "demo", "--dashboard") as demo:
        page.goto(demo.address)
        assert page.url == f"{demo.origin}/"
        expect(page.get_by_text("Synthetic data")).to_be_visible()
        expect(page.get_by_role("row", name="in-house-coder")).to_contain_text("unknown")
        assert page.locator(".days rect.c0").count() > 10

        page.locator(".filters summary").press("Enter")
        page.fill("[name=team]", "web")
        follow(page, page.locator("[name=team]"), "Usage")
        follow(page, link("User"), "Usage")
        assert page.url == f"{demo.origin}/?team=web&by=user"
        assert sorted(page.locator("tbody a").all_inner_texts()) == [COLLEAGUE, "dev-04@example.com"]
        follow(page, page.locator(".chip"), "Usage")

        go("s", "Sessions")
        states = ["waiting for approval", "compacting", "running", "running", "idle"]
        expect(page.locator(".live .state")).to_have_text(states)
        page.keyboard.type("jjjjk")
        follow(page, page.locator(":focus"), page.locator(":focus").inner_text())
        expect(page.locator(".lanes > a")).to_have_text(["Main thread", "Explore", "Plan"])
        expect(page.locator(".divider")).to_have_text([re.compile("Branch"), re.compile("Compaction")])
        expect(page.locator(".call .bar")).to_have_count(page.locator(".call").count())
        page.locator(".did summary", has_text="Edit").first.press("Enter")
        expect(page.locator(".did[open] .result")).to_contain_text("was updated")
        follow(page, page.locator(".call a").last, "A call to")
        follow(page, link("summary"), "Summary")
        follow(page, link("Raw record"), "Raw exchange")
        expect(page.locator(".pair")).to_contain_text("message_start")

        with page.expect_navigation():
            page.keyboard.press("/")
        page.fill("#q", "rewrite module")
        follow(page, page.locator("#q"), "Search")
        follow(page, page.locator(".hit-row a"), "")
        expect(page.locator(":target")).to_contain_text("Rewrite the whole module.")
        expect(page.locator(":target")).to_be_in_viewport()

        go("p", "Prompts")
        follow(page, page.get_by_role("button", name="Compare"), "From")
        expect(page.locator(".diff ins")).to_have_text("+Run the tests after each edit.")
        follow(page, page.locator("h1 a"), "System prompt")
        for key, heading in (
            ("c", "Cache misses"),
            ("l", "Rate limits"),
            ("f", "Fleet"),
            ("a", "Access log"),
        ):
            go(key, heading)
            assert page.locator("[data-stop]").count() or key == "a"
        assert seen == views.VIEWS.keys()

        light = background(page)
        page.emulate_media(color_scheme="dark")
        dark = background(page)
        page.locator("#theme").press("Enter")
        page.reload()
        assert background(page) == light != dark
        page.close()  # before its server stops
    assert not embedded.home.exists()


def test_the_list_follows_the_spool_and_keeps_the_focus(page, embedded):
    machine = Machine("a.long.name.from.before@users.noreply.example.com", "box", random.Random(0))
    machine.sit_down(time.time() - 60, "billing", "main")
    thread = Claude(machine, "one", "claude-sonnet-4-6", "Help.", "2.1.358")
    thread.prompt("Tidy up.")
    thread.answer("Looking.", ("Bash", {"command": "rm -r build"}))
    spool(embedded, machine.user, machine.messages)
    with served(embedded, "dashboard", "--port", 0) as local:
        page.goto(f"{local.origin}/sessions?token={local.token}")
        expect(page.locator(".live .state")).to_have_text("running")
        expect(page.locator("tbody td").last).to_be_in_viewport(ratio=1)
        page.keyboard.press("j")
        machine.hook(
            "one", "claude-code", "PermissionRequest", tool_name="Bash", tool_input={"command": "rm x"}
        )
        spool(embedded, machine.user, machine.messages[-1:])
        expect(page.locator(".live .waiting code")).to_have_text("Bash rm x")
        expect(page.locator(":focus")).to_have_text("Tidy up.")
        page.close()


def test_another_port_gets_no_cookie_and_a_bookmark_still_opens(page, embedded):
    cookies = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["Cookie"])
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with (
        served(embedded, "dashboard", "--port", 0) as local,
        ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour,
    ):
        page.goto(local.address)
        threading.Thread(target=neighbour.serve_forever, args=[0.01], daemon=True).start()
        for path in ("/", "/sessions", "/api/usage"):
            page.goto(f"http://127.0.0.1:{neighbour.server_port}{path}")
        neighbour.shutdown()
        assert set(cookies) == {None}
        for earlier in ("", "/~of-an-earlier-start"):
            page.goto(f"http://{urlsplit(local.origin).netloc}{earlier}/fleet?user=x", wait_until="commit")
            expect(page.locator("h1")).to_have_text("Fleet")
            assert page.url == f"{local.origin}/fleet?user=x"
        page.close()


def test_captured_markup_stays_text_on_every_page(page, office):
    sign_in(page, f"{office.origin}/sessions", OWNER_LOGIN)
    asked = [
        (view, {"q": "onerror"}) for view in ("sessions", "search", "cache", "prompts", "limits", "fleet")
    ]
    asked += [
        ("", {"by": "branch", "model": MARKUP}),
        ("", {"team": MARKUP}),
        *office.private_views().items(),
    ]
    for view, query in asked:
        page.goto(f"{office.origin}/{view}?{urlencode(query)}")
        found = page.evaluate(
            "[document.querySelectorAll('#injected, script').length, document.body.textContent]"
        )
        assert (found[0], "</svg><img id=injected" in found[1]) == (1, True), view


def test_a_second_user_is_refused_a_transcript_by_page_and_by_api(page, office):
    query = urlencode({"user": ALIAS, "id": SESSION})
    sign_in(page, f"{office.origin}/session?{query}", COLLEAGUE)
    expect(page.locator("h1")).to_have_text("This is private")
    assert page.goto(f"{office.origin}/api/session?{query}").status == 403
    page.goto(f"{office.origin}/sessions?team=web")
    expect(page.locator(".live .waiting", has_text="dev-09")).to_contain_text("Private session")
    assert PRIVATE not in page.content()
    follow(page, page.get_by_role("button", name="Sign out"), "Signed out")
    assert page.goto(f"{office.origin}/api/usage").status == 401


def test_an_admin_reads_it_and_is_logged(page, office):
    sign_in(page, f"{office.origin}/session?{urlencode({'user': ALIAS, 'id': SESSION})}", ADMIN)
    expect(page.locator(".said.prompt")).to_contain_text(PRIVATE)
    expect(page.locator(".banner").first).to_contain_text("as an admin")
    follow(page, page.get_by_role("link", name="Access log"), "Access log")
    expect(page.locator("tbody td").nth(1)).to_have_text(ADMIN)
    assert page.locator("tbody td").all_inner_texts()[2:] == [ALIAS, "session", SESSION]
