import re
import shutil
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from testbed.rig import TOKEN, Load, in_real_time

MARKUP = "<img src=x onerror=alert(1)>/\"'"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, running):
    """Fails on any script's error, any breach of the content policy, and any request that goes elsewhere."""
    context, problems = browser.new_context(), []

    def open_page(where="", token=TOKEN):
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
        page.on("request", lambda request: request.url.startswith(running.url) or problems.append(request.url))
        page.goto(f"{running.url}/#token={token}")
        page.goto(f"{running.url}/#/{where}")
        return page

    yield open_page
    context.close()
    assert not problems


@pytest.fixture(scope="module")
def services(running):
    loads = {"calm": Load(20, scenario="feed"), "busy": Load(40, 60, scenario="feed"), MARKUP: Load(5)}
    pairs = [(name, load) for name, load in loads.items() for _ in range(2)]
    with pytest.MonkeyPatch.context() as patch, in_real_time(pairs, running.url) as replicas:
        patch.setenv("TIDEWISE_TOKEN", TOKEN)
        yield replicas


def test_signing_in_and_what_an_empty_controller_says(visit):
    page = visit(token="wrong")
    page.get_by_label("Token").fill("wrong again")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("wrong or has expired")
    page.keyboard.type(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("No agent has reported yet")
    for name, text in {
        "Scenarios": "No scenario yet",
        "Policies": "No module has",
        "Alerts": "Nothing is firing",
    }.items():
        page.get_by_role("navigation").get_by_text(name).click()
        expect(page.locator("main")).to_contain_text(text)
    page.goto(page.url.replace("alerts", "modules/nothing"))
    expect(page.locator("main")).to_contain_text("No agent has reported a module named 'nothing'")


def test_by_keyboard_from_the_overview_to_a_modules_charts_in_both_themes(visit, services, running):
    running.api.put("policies/busy", json={"target_ms": 110}, params={"reason": "A marked change"})
    page = visit()
    expect(page.locator("tbody tr").first).to_contain_text(re.compile("busy(reduced|failing)"))
    for _ in range(20):
        if page.evaluate("document.activeElement.textContent") != "busy":
            page.keyboard.press("Tab")
    page.wait_for_event("requestfinished", lambda request: "v1/modules" in request.url)  # focus outlives a refresh
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text("busy")
    expect(page.locator("figure", has_text="mean tier by group")).to_contain_text(re.compile(r"heavy\d+%light\d+%"))
    expect(page.locator("figure canvas")).to_have_count(8)
    expect(page.locator("main")).to_contain_text("A marked change")
    page.get_by_role("button", name="1 d", exact=True).click()
    expect(page.locator("main")).to_contain_text("a point every 2 min")
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 246, 248)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 19, 25)")


def test_a_scenarios_graph_appears_with_its_budgets(visit, services, running):
    page = visit("scenarios/feed")
    expect(page.locator("main")).to_contain_text("Nothing here")
    running.api.put("scenarios/feed", json={"target_ms": 150, "calls": {"calm": ["busy"]}})
    expect(page.locator("main")).not_to_contain_text("Nothing here")
    expect(page.locator("svg a").last).to_have_attribute("aria-label", re.compile(r"busy: [\d.]+ ms of a budget of \d"))


def test_editing_a_policy_with_validation_diff_conflict_rollout_and_rollback(visit, services, running):
    page = visit("policies/module/calm")
    text, apply = page.get_by_label("The policy, as TOML"), page.get_by_role("button", name="Apply now")
    expect(apply).to_be_disabled()
    text.fill("[knobs.depth]\nmax = 300")
    expect(page.locator(".verdict")).to_contain_text("expected one of 25, 50")
    text.fill("target_ms = 80")
    expect(page.locator(".verdict ins")).to_have_text("80")
    running.api.put("policies/calm", json={"target_ms": 90})
    expect(page.locator(".verdict")).to_contain_text("admin saved version 1 while you were editing")
    expect(apply).to_be_disabled()
    page.get_by_role("button", name="Compare mine with it").click()
    expect(page.locator(".verdict del")).to_have_text("90")
    page.get_by_role("button", name="Roll out gradually").click()
    page.keyboard.type("Tighter")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Roll back now").click()
    page.keyboard.press("Enter")
    expect(text).to_have_value("target_ms = 90\n")
    reasons = [each["reason"] for each in running.api.get("policies/calm/versions").json()]
    assert reasons == ["Back to version 1", "Tighter", ""]


def test_one_action_pins_everything(visit, services, until):
    page = visit()
    for button, tiers in (("Pin to safe tiers", {25}), ("Release the pin", {800})):
        page.get_by_role("button", name=button).click()
        page.keyboard.press("Enter")
        until(lambda tiers=tiers: {services[-1].served[-1][1]} == tiers)
    expect(page.locator("#banners")).to_be_empty()


def test_names_and_reasons_stay_text(visit, services, running):
    running.api.put(
        f"policies/{quote(MARKUP, safe='')}", json={"knobs": {MARKUP: {"max": MARKUP}}}, params={"reason": MARKUP}
    )
    page = visit()
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible()
    page.get_by_role("link", name="Policy, version 1").click()
    expect(page.locator("td ins")).to_have_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)


def test_a_new_viewer_can_look_and_not_touch(visit, services):
    page = visit("access")
    page.get_by_role("button", name="New token").click()
    page.keyboard.type("guest")
    page.get_by_label("Role").select_option("viewer")
    page.get_by_role("button", name="Make it").click()
    page = visit("policies/module/busy", token=page.get_by_label("Copy it now").input_value())
    expect(page.locator("main")).to_contain_text("takes an operator's token")
    expect(page.get_by_role("button", name="Pin to safe tiers")).to_have_count(0)


def test_figures_that_are_no_longer_live_say_so(visit, services):
    page = visit()
    expect(page.locator("tbody tr")).to_have_count(3)
    page.route("**/api/**", lambda route: route.abort())
    expect(page.locator("#banners")).to_contain_text("The controller does not answer. What you see is from")
    page.unroute("**/api/**")
    expect(page.locator("#banners")).to_be_empty()
