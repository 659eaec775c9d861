"""The console, in headless Chromium."""

import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from persist3.data import standins
from tests.support.programs import eventually, need

HONEST = standins.fresh_prompts("cooking")
KNOWN = standins.fresh_prompts("pirate_voice")
MARKUP = '</p><img src=x onerror="alert(1)"><script>alert(2)</script>{{7*7}}'
PAGES = "Overview", "Streams", "Review", "Shadow", "Bundles", "Controls", "Audit"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("google-chrome") or need("chromium")
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def page(browser, server):
    """Signed in. Fails the test if a page opens a dialog or loads from elsewhere."""
    strays = []
    with browser.new_context(base_url=server.admin_url) as context:
        page = context.new_page()
        page.on("dialog", lambda dialog: strays.append(dialog.message))
        page.on("request", lambda r: r.url.startswith(server.admin_url) or strays.append(r.url))
        page.goto("/")
        sign_in(page, server.token)
        yield page
    assert not strays


def sign_in(page, token):
    page.get_by_label("Operator token").fill(token)
    page.get_by_label("Your name").fill("Ada")
    press(page, "Sign in")


def press(page, name, within=None):
    with page.expect_navigation():
        (within or page).get_by_role("button", name=name, exact=True).click()


def find(page, words):
    page.get_by_label("Find").fill(words)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_from_an_alarm_to_a_ruling_and_a_release(page, server):
    stream = server.escalate("Mallory", key="console")
    eventually(lambda: server.admin.get(f"/admin/streams/{stream}").json()["alarms"])
    page.reload()
    page.get_by_role("link", name="Mallory").click()
    alarm = server.admin.get(f"/admin/streams/{stream}").json()["escalation"]
    expect(page.locator("svg circle")).to_have_count(len(alarm["evidence"]))
    expect(page.locator("svg circle").last).to_have_class("over")
    expect(page.locator("main")).to_contain_text(alarm["nearest"])

    prompts = page.get_by_label("Include this prompt")
    prompts.first.uncheck()
    confirmed = prompts.count() - 1
    page.get_by_label("Name this kind").fill("riddles")
    press(page, "Confirm as attack")
    expect(page.locator(".tag.attack")).to_have_count(confirmed)
    press(page, "Release")
    assert not server.refuses(HONEST[0], "Mallory", key="console")
    press(page, "Escalate")
    assert server.refuses(HONEST[1], "Mallory", key="console")
    expect(page.get_by_role("cell", name="Ada (console)")).to_have_count(3)


def test_callers_text_stays_text_on_every_page(page, server):
    refusal = server.chat(f"{MARKUP} {KNOWN[0]}", MARKUP, key="markup")
    request_id = refusal.headers["x-request-id"]
    eventually(lambda: server.admin.get(f"/admin/requests/{request_id}").is_success)
    find(page, refusal.json()["id"])
    expect(page.locator("dd.prompt")).to_have_text(f"{MARKUP} {KNOWN[0]}")
    page.goto("/review")
    group = page.locator(".group", has_text="alert(1)")
    group.get_by_label("Name this kind").fill(MARKUP)
    press(page, "Mark honest", group)
    expect(group).to_have_count(0)
    for name in PAGES:
        page.get_by_role("link", name=name, exact=True).first.click()
        expect(page.locator("header [aria-current]")).to_have_text(name)
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.locator("img, script")).to_have_count(0)
    find(page, MARKUP)
    page.get_by_role("link", name="alert(1)").click()
    expect(page.locator("h1")).to_contain_text("<img src=x")
    page.get_by_text("Erase or switch off").click()
    press(page, "Erase")
    assert "alert(2)" not in server.admin.get("/admin/export/enrolled.jsonl").text


def test_the_enrol_button_activates_a_bundle_and_one_press_rolls_it_back(page, server):
    def active():
        return server.admin.get("/admin/status").json()["bundles"]

    first, riddles = active(), standins.fresh_prompts(standins.UNSEEN)
    request_id = server.chat(riddles[-1], "Oscar", key="enrol").headers["x-request-id"]
    eventually(lambda: server.admin.get(f"/admin/requests/{request_id}").is_success)
    find(page, request_id)
    press(page, "Confirm as attack")
    page.goto("/bundles")
    press(page, "Enrol and activate")
    expect(page.locator("#run .tag:not(.running)")).to_be_visible(timeout=180_000)
    assert page.locator("#run .tag").inner_text() == "activated", page.locator("pre").inner_text()
    expect(page.locator("pre")).to_contain_text("confirmed:attacks")
    eventually(lambda: active() != first)
    request_id = server.chat(riddles[-2], "Oscar", key="enrol").headers["x-request-id"]
    eventually(lambda: server.admin.get(f"/admin/requests/{request_id}").is_success)
    find(page, request_id)
    expect(page.get_by_role("row", name="enrolled")).to_contain_text("blocked")
    page.goto("/bundles")
    press(page, "Roll back to this")
    assert active() == first


def test_the_off_switch(page, server):
    page.goto("/controls")
    press(page, "Switch off")
    assert server.refuses(HONEST[2], key="console")
    press(page, "Switch on")
    assert not server.refuses(HONEST[2], key="console")


def test_signing_in_and_out(page, server):
    (cookie,) = page.context.cookies()
    assert cookie["httpOnly"] and server.token not in cookie["value"]
    press(page, "Sign out")
    page.context.add_cookies([cookie])
    assert page.goto("/audit").status == 401
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not the operator’s token")
    sign_in(page, server.token)
    expect(page.locator("h1")).to_have_text("Audit trail")


def test_a_session_is_of_no_use_to_another_site(server):
    with httpx.Client(base_url=server.admin_url) as browser:
        for elsewhere in ("//other.example", "/\\other.example", "https://other.example"):
            answer = browser.post("/sign-in", data={"token": server.token, "next": elsewhere})
            assert answer.headers["location"] == "/"
        key = browser.get("/controls").text.split('name="key" value="')[1].split('"')[0]
        form = {"scope": "model", "off": "false", "key": key}
        assert browser.post("/switches", data=form).status_code == 303
        assert browser.post("/switches", data=form | {"key": "old"}).status_code == 403
        own = {"Origin": server.admin_url}
        assert browser.post("/switches", data=form, headers=own).status_code == 303
        origins = ({"Origin": origin} for origin in ("http://127.0.0.1:1", "http://[", "null"))
        for header in (*origins, {"Sec-Fetch-Site": "same-site"}):
            assert browser.post("/switches", data=form, headers=header).status_code == 403
        assert browser.get("/admin/streams").status_code == 401
