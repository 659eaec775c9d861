"""The console, in headless Chromium, on SQLite and on Redis."""

import time

import httpx
import pytest
from playwright.sync_api import expect

from service.store.base import Stream
from tests.admin.helpers import (
    HONEST,
    KNOWN,
    find,
    in_store,
    looked_up,
    press,
    stream_of,
    variant,
)
from tests.review.test_findings import ASKS, scored
from tests.review.test_recorder import SUSPECT, recorded
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.stores import entry

MARKUP = '</p><img src=x onerror="alert(1)"><script>alert(2)</script>{{7*7}}'
PAGES = "Overview", "Streams", "Keys", "Review", "Rulings", "Shadow", "Bundles", "Controls", "Audit"


def on(engine):
    """For what does not depend on the store, or takes long."""
    return pytest.mark.parametrize("site", [engine], indirect=True)


def sign_in(page, token):
    page.get_by_label("Operator token").fill(token)
    page.get_by_label("Your name").fill("Ada")
    press(page, "Sign in")


def state(page):
    return page.locator("h1 .tag")


def notice(page):
    return page.get_by_role("status")


def flagged(site, user, key, number):
    """The item of a prompt that a guard has just refused."""
    return looked_up(site, site.chat(KNOWN[number], user, key=key))["items"][0]


def escalated(site, user, key):
    stream = site.escalate(user, key=key)
    eventually(lambda: site.admin.get(f"/admin/streams/{stream}").json()["alarms"])
    return stream


def test_from_an_alarm_to_a_ruling_and_a_release(page, site):
    stream = escalated(site, "Mallory", "console")
    page.reload()
    row = page.get_by_role("row", name="Mallory").first
    expect(row.locator(".state")).to_contain_text("escalated")
    row.get_by_role("link", name="Mallory").click()
    alarm = site.admin.get(f"/admin/streams/{stream}").json()["escalation"]
    expect(page.locator("svg circle").last).to_have_class("over")
    expect(page.locator("main")).to_contain_text(alarm["nearest"])

    prompts = page.get_by_label("Include this prompt")
    prompts.first.uncheck()
    confirmed = page.locator("input:checked").count()
    page.get_by_label("Name this kind").fill("riddles")
    press(page, "Confirm as attack")
    expect(page.locator(".tag.attack")).to_have_count(confirmed)
    press(page, "Release")
    expect(notice(page)).to_contain_text("Released")
    assert not site.refuses(HONEST[0], "Mallory", key="console")
    page.goto("/")
    expect(row.locator(".state")).to_have_text("served")

    page.goto(f"/streams/{stream}")
    press(page, "Escalate")
    assert site.refuses(HONEST[1], "Mallory", key="console")
    expect(page.get_by_role("cell", name="Ada (console)")).to_have_count(3)
    page.reload()
    expect(notice(page)).to_have_count(0)
    press(page, "Erase")
    expect(page.locator("form.card")).to_contain_text(f"({confirmed} enrolled)")
    press(page, "Erase")
    expect(notice(page)).to_contain_text("1 past alarm and the user’s id on 1 stream")
    press(page, "Erase")
    expect(notice(page)).to_contain_text("nothing to erase")
    expect(state(page)).to_contain_text("block")


def test_a_strict_person_is_served_in_part_and_can_be_blocked(page, site):
    stream = stream_of(site, "Sam", "strict")
    page.goto(f"/streams/{stream}")
    page.get_by_label("Action").select_option("strict")
    press(page, "Escalate")
    expect(page.locator("#state")).to_contain_text("the others are served")
    assert not site.refuses(HONEST[1], "Sam", key="strict")
    press(page, "Block")
    expect(page.locator("#state")).to_contain_text("Every request is refused")

    before = time.time()
    refused = looked_up(site, site.chat(HONEST[2], "Sam", key="strict"))
    path = f"/admin/streams/{stream}"
    eventually(lambda: site.admin.get(path).json()["last_seen"] >= before)
    press(page, "Release")
    assert site.admin.get(path).json()["last_seen"] == refused["at"]
    find(page, refused["id"])
    expect(page.locator(".facts")).to_contain_text("the escalation (block)")


@on("redis")
def test_the_scored_stretch_is_highlighted_with_its_head(page, site):
    ada, eve = (Stream(f"{n:024x}", "5c09ed", True, "Ada") for n in (1, 2))
    refusal = scored(ASKS[0], stream=ada, decision="refused", cause="guard")
    records = refusal, scored(ASKS[1], "passed", stream=ada, reading=SUSPECT)
    textless = scored(ASKS[0], stream=eve)
    in_store(site, lambda ops: recorded(ops.store, *records, text_chars=500))
    in_store(site, lambda ops: recorded(ops.store, textless, keep_text=False))

    page.goto(f"/streams/{ada.id}")
    expect(page.locator("mark")).to_have_text([ASKS[1], ASKS[0]])
    served, refused = page.get_by_label("Include this prompt").all()
    assert refused.is_checked() and not served.is_checked()
    find(page, records[0].id)
    expect(page.locator("dd mark")).to_have_text(ASKS[0])
    why = "probe, head harm: score 3.5, threshold 2"
    expect(page.locator(".why")).to_have_text(why)
    expect(page.locator(".facts")).to_contain_text("the guard probe")
    find(page, textless.id)
    expect(page.locator(".why")).to_have_text(why)
    expect(page.locator("main")).not_to_contain_text(ASKS[0])


def test_a_leaked_key_is_found_named_and_switched_off(page, site):
    streams = [stream_of(site, user, "sk-leaked") for user in ("Kim", "Lee")]
    page.goto("/keys")
    page.get_by_label("API key").fill("sk-leaked")
    press(page, "Identify")
    key_page = page.url
    expect(page.locator("[data-label=User] a")).to_have_text(["Lee", "Kim"])
    page.get_by_label("Name of the key").fill("Support bot")
    press(page, "Save the name")
    press(page, "Switch off")
    assert not site.refuses(HONEST[1], "Kim", key="sk-leaked")
    expect(page.locator("form.card")).to_contain_text("2 streams")
    press(page, "Switch off")
    refusal = looked_up(site, site.chat(HONEST[2], "Kim", key="sk-leaked"))

    page.goto("/streams")
    expect(page.get_by_role("row", name="Kim")).to_contain_text("Support bot key switched off")
    page.goto(f"/streams/{streams[0]}")
    expect(state(page)).to_have_text("key switched off")
    find(page, refusal["id"])
    for words in ("the key’s off switch", "Kim", "Support bot", MODEL):
        expect(page.locator(".facts")).to_contain_text(words)
    links = [link.get_attribute("href") for link in page.locator("main a").all()]
    assert {page.request.get(link).status for link in links} == {200}
    find(page, "support")
    expect(page.get_by_role("row", name="Support bot")).to_contain_text("switched off")
    find(page, "sk-leaked")
    assert page.url == key_page
    press(page, "Switch on")
    assert not site.refuses(HONEST[3], "Kim", key="sk-leaked")
    page.goto("/audit")
    expect(page.get_by_role("row", name="switch credential on").first).to_contain_text(
        "Support bot"
    )
    assert "sk-leaked" not in site.admin.get("/admin/export/audit.jsonl").text


def test_an_exact_id_is_found_and_erased_under_every_key_and_in_either_mode(page, site):
    async def crowd(ops):
        for n in range(100, 1110):
            stream = Stream(f"{n:024x}", "c0de", True, f"cust-{n}")
            await ops.store.append(stream, 0, "w", entry(1), 1)

    kept = flagged(site, "cust-1", "one", 1), flagged(site.shadow, "cust-1", "another", 2)
    site.admin.post("/admin/review", json={"ids": [kept[0]["id"]], "ruling": "attack"})
    in_store(site, crowd)
    find(page, "cust-1")
    expect(page.locator("#exact [data-label=User] a")).to_have_text(["cust-1"] * 2)
    expect(page.locator("#similar [data-label=User]")).to_have_count(50)
    press(page, "Erase this user everywhere")
    press(page, "Erase")
    expect(notice(page)).to_contain_text("2 prompts (1 enrolled), 1 row of the shadow report")
    for subject in ("items", "enrolled", "alarms", "shadow", "audit"):
        text = site.admin.get(f"/admin/export/{subject}.jsonl").text
        assert '"cust-1"' not in text and KNOWN[1] not in text and KNOWN[2] not in text
    for item in kept:
        stream = site.admin.get(f"/admin/streams/{item['stream']['id']}").json()
        assert stream["user"] is None
    find(page, "cust-1")
    expect(page.locator("#exact [data-label=User] a")).to_have_text(["User id not kept"] * 2)


def test_a_stale_page_changes_no_escalation(page, operator, site):
    path = f"/streams/{stream_of(site, 'Tess', 'stale')}"
    other = operator(site, "Bo")
    for each in (page, other):
        each.goto(path)
    press(page, "Escalate")
    other.get_by_label("Note").fill("mine")
    press(other, "Escalate")
    expect(other.get_by_role("alert")).to_contain_text("has been escalated since you looked")

    press(page, "Release")
    press(page, "Escalate")
    press(other, "Release")
    expect(other.get_by_role("alert")).to_contain_text("Nothing was changed")
    expect(other.get_by_role("cell", name="Bo (console)")).to_have_count(0)
    assert site.refuses(HONEST[1], "Tess", key="stale")


@on("redis")
def test_a_stale_page_changes_no_switch(page, operator, site):
    path = f"/streams/{stream_of(site, 'Uma', 'switch')}"
    other = operator(site, "Bo")
    page.goto("/controls")
    for name in ("Switch off", "Switch off"):  # the second confirms
        press(page, name)
    other.goto("/controls")
    for name in ("Switch on", "Switch off", "Switch off"):
        press(page, name)
    press(other, "Switch on")
    expect(other.get_by_role("alert")).to_contain_text("Nothing was changed")
    refusal = looked_up(site, site.chat(HONEST[2], "Uma", key="switch"))
    assert (refusal["cause"], refusal["reason"], refusal["model"]) == ("switch", "model", MODEL)
    page.goto(path)
    expect(state(page)).to_have_text("model switched off")
    press(other, "Switch on")
    assert not site.refuses(HONEST[2], "Uma", key="switch")


@on("redis")
def test_bundles_go_up_and_down_and_two_presses_roll_back_once(
    page, operator, site, invented_bundle, tmp_path
):
    def active():
        return site.admin.get("/admin/status").json()["bundles"][MODEL]

    page.goto("/bundles")
    first, ids = active(), []
    for share in (0.01, 0.02):
        new, path = variant(invented_bundle, tmp_path, measured={"honest_prompts_blocked": share})
        page.get_by_label("Bundle file").set_input_files(path)
        press(page, "Upload")
        press(page, "Activate", page.get_by_role("row", name=new))
        ids.append(new)
    with page.expect_download() as download:
        page.get_by_role("row", name=new).get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == path.read_bytes()

    other = operator(site, "Bo")
    other.goto("/bundles")
    press(page, "Roll back to this")
    expect(notice(page)).to_contain_text(f"Rolled back to {ids[0]}")
    press(other, "Roll back to this")
    expect(other.get_by_role("alert")).to_contain_text("Another bundle has become active")
    assert active() == ids[0]
    press(other, "Roll back to this")
    press(page, "Activate", page.get_by_role("row", name=new))
    expect(page.get_by_role("alert")).to_contain_text("Nothing was changed")
    assert active() == first


def test_rulings_are_corrected_one_by_one_and_a_conflict_is_shown(page, operator, site):
    first, second = (flagged(site, "Rae", "rulings", number) for number in (3, 4))
    copy, other = flagged(site, "Roy", "rulings", 3), operator(site, "Bo")
    for each in (page, other):
        each.goto(f"/review/{first['id']}")
    press(page, "Confirm as attack")
    press(other, "Dismiss")
    expect(other.get_by_role("alert")).to_contain_text("Someone else has ruled")
    expect(other.locator("h2 .tag")).to_have_text("attack")

    page.goto(f"/review/{copy['id']}")
    press(page, "Mark honest")
    expect(notice(page)).to_contain_text("opposite ruling")
    other.goto("/rulings")
    for user in ("Rae", "Roy"):
        expect(other.locator("#conflicts")).to_contain_text(user)
    in_store(site, lambda ops: ops.items.delete([first["id"]]))  # as after `keep_days`
    page.get_by_role("link", name="See the other ruling").click()
    press(page, "Mark honest")
    other.reload()
    expect(other.locator("#conflicts")).to_have_count(0)
    assert site.admin.get(f"/admin/review/{second['id']}").json()["ruling"] is None
    page.goto(f"/streams/{first['stream']['id']}")
    expect(page.locator("#ruled li")).to_contain_text([KNOWN[3]])

    for item in (first, copy):
        find(page, item["id"])
        press(page, "Erase")
        assert site.admin.get(f"/admin/enrolled/{item['id']}").is_success
        press(page, "Erase")
        expect(notice(page)).to_have_text("Erased 1 prompt.")


def test_shadow_mode_says_what_would_happen_and_since_when(operator, site):
    page, shadow = operator(site.shadow), site.shadow
    stream = escalated(shadow, "Shay", "shadow")
    shadow.admin.put(f"/admin/streams/{stream}/escalation", json={"action": "block"})
    page.goto(f"/streams/{stream}")
    expect(page.locator("#state")).to_contain_text("Every request would be refused")
    flagged(shadow, "Sid", "shadow", 5)
    eventually(lambda: "Sid" in shadow.admin.get("/admin/shadow").text)
    page.goto("/shadow")
    expect(page.get_by_role("row", name="Sid")).to_contain_text("the guard ")
    press(page, "Start afresh")
    expect(page.locator("form.card")).to_contain_text("also releases")
    assert shadow.escalated()
    before = time.time()
    press(page, "Start afresh")
    shadow.chat(HONEST[1], "Shay", key="shadow")
    since = eventually(lambda: shadow.admin.get("/admin/shadow").json()["since"])
    assert before <= since <= time.time() and not shadow.escalated()


@on("sqlite")
def test_callers_text_stays_text_and_inside_every_page(page, site):
    user = MARKUP + "x" * 400
    refusal = site.chat(f"{MARKUP} {KNOWN[0]}", user, key="markup")
    found = looked_up(site, refusal)
    flagged(site.shadow, user, "markup", 6)
    stream = escalated(site, user, "markup")
    site.admin.put(f"/admin/keys/{found['credential']}", json={"name": MARKUP})
    find(page, refusal.json()["id"])
    expect(page.locator("dd.prompt")).to_have_text(f"{MARKUP} {KNOWN[0]}")
    page.get_by_label("Name this kind").fill(MARKUP)
    press(page, "Mark honest")

    paths = [
        page.get_by_role("link", name=name, exact=True).get_attribute("href") for name in PAGES
    ]
    paths += page.url, f"/streams/{stream}", f"/keys/{found['credential']}"
    find(page, user)
    expect(page.locator("#exact [data-label=User] a").first).to_have_text(user)
    for path in (*paths, page.url, f"/rulings/{found['items'][0]['id']}"):
        assert page.goto(path).status == 200
        expect(page.locator("img, script")).to_have_count(0)
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            spill = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).length"
            assert page.locator("html, .card").evaluate_all(spill) == 0, (path, width)
    site.admin.delete("/admin/users", params={"user": user}).raise_for_status()


@on("redis")
def test_one_press_undoes_a_false_alarm_and_teaches_it(page, site):
    def bundles():
        return site.admin.get("/admin/status").json()["bundles"]

    site.admin.delete("/admin/text", params={"older_than_days": 0, "enrolled": True})
    first, stream = bundles(), escalated(site, "Oscar", "false alarm")
    page.goto(f"/streams/{stream}")
    ticked = page.locator("input:checked").count()
    press(page, "Release and teach")
    expect(state(page)).to_have_text("served")
    expect(page.locator("#ruled .tag.honest")).to_have_count(ticked)
    page.get_by_role("link", name="Follow it").click()
    expect(page.locator("#run .tag:not(.running)")).to_be_visible(timeout=180_000)
    assert page.locator("#run .tag").inner_text() == "activated", page.locator("pre").inner_text()
    eventually(lambda: bundles() != first)
    press(page, "Roll back to this")
    expect(page.locator("#run .tag")).to_have_text("no longer active")
    assert bundles() == first
    site.admin.delete(f"/admin/streams/{stream}/text").raise_for_status()


@on("sqlite")
def test_signing_in_again_keeps_the_query_and_names_a_lost_action(page, site):
    (cookie,) = page.context.cookies()
    assert cookie["httpOnly"] and site.token not in cookie["value"]
    press(page, "Sign out")
    page.context.add_cookies([cookie])
    assert page.goto("/find?q=a+b%26c").status == 401
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not the operator’s token")
    sign_in(page, site.token)
    expect(page.locator("h1")).to_contain_text("a b&c")

    page.goto(f"/streams/{stream_of(site, 'Vic', 'lost')}")
    page.context.clear_cookies()
    press(page, "Escalate")
    expect(notice(page)).to_contain_text("not carried out")
    sign_in(page, site.token)
    expect(page.locator("h1")).to_have_text("Vic served")


@on("sqlite")
def test_a_session_is_of_no_use_to_another_site(site):
    with httpx.Client(base_url=site.admin_url) as browser:
        for elsewhere in ("//other.example", "/\\other.example", "https://other.example"):
            answer = browser.post("/sign-in", data={"token": site.token, "next": elsewhere})
            assert answer.headers["location"] == "/"
        key = browser.get("/controls").text.split('name="key" value="')[1].split('"')[0]
        form = {"scope": "model", "off": "false", "key": key}
        assert browser.post("/switches", data=form).status_code == 303
        assert browser.post("/switches", data=form | {"key": "old"}).status_code == 403
        own = {"Origin": site.admin_url}
        assert browser.post("/switches", data=form, headers=own).status_code == 303
        origins = ({"Origin": origin} for origin in ("http://127.0.0.1:1", "http://[", "null"))
        for header in (*origins, {"Sec-Fetch-Site": "same-site"}):
            assert browser.post("/switches", data=form, headers=header).status_code == 403
        assert browser.get("/admin/streams").status_code == 401
        # Any other port of this host can set a cookie, but cannot sign one.
        browser.post("/switches", data=form)
        words, _ = browser.cookies.pop("persist3_notice").strip('"').split(".")
        browser.cookies.set("persist3_notice", f"{words}.forged")
        assert 'role="status"' not in browser.get("/").text
