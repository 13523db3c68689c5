"""The dashboard in real Chromium, against a real collector."""

import os
import re
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.browser import ALL_DRAWN, chart, drag_across, find_chromium, launch, line
from tests.dashboard.runs import ONSET, break_run, healthy_run, obey_rollback, steady, train
from tests.support import TOKEN, Live, Sender, step_record, wait_for
from trainer_agent import Agent

# In CI, a missing browser is a failure.
pytestmark = pytest.mark.skipif(not (find_chromium() or os.environ.get("CI")), reason="Chromium is not on PATH")
expect.set_options(timeout=60_000)
REWARD, NORM = "lines:reward", "lines:grad_norm"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def visit(browser, collector):
    """Opens a page. The test fails if a script throws, or if anything is asked of another server."""
    problems, contexts = [], []

    def open_page(path, token=TOKEN, base=collector.url, **options):
        contexts.append(browser.new_context(**{"viewport": {"width": 1400, "height": 900}} | options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(base) or problems.append(request.url))
        page.goto(f"{base}/ui/{path}{'&' if '?' in path else '?'}token={token}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems


def press(page, name):
    page.get_by_role("button", name=name, exact=isinstance(name, str)).click()


def test_pause_roll_back_resume_and_stop_a_live_trainer_by_click(collector, visit, tmp_path):
    weights, loaded, resyncs, quit = {"step": 0}, [], [], threading.Event()

    def load(folder):
        weights["step"] = int((folder / "weights").read_text())
        loaded.append(weights["step"])

    def trainer():
        with Agent("live", run_id="run") as agent:
            agent.checkpoints(
                tmp_path / "ckpt", save=lambda to: (to / "weights").write_text(str(weights["step"])), load=load
            )
            agent.remedies(resync=lambda: resyncs.append(weights["step"]))
            for step in agent.steps(10**6):
                weights["step"] += 1
                agent.log(steady(step))
                if quit.wait(0.01 if step < 40 else 0.3):
                    break

    thread = threading.Thread(target=trainer, daemon=True)
    thread.start()
    try:
        page = visit("", token=collector.core.tokens.create("omar", "operator"))
        page.locator("a.run-row").click()
        page.wait_for_function(f"() => {line(REWARD)}?.x.at(-1) > 40")
        press(page, "Pause")
        expect(page.locator("#verdict")).to_contain_text("Paused by omar")
        paused_at = weights["step"]

        press(page, "Roll back")
        page.get_by_label("Resync the sampler").check()
        dialog = page.get_by_role("dialog")
        expect(dialog.locator("dl")).to_contain_text("Resync the sampler.")
        target = int(re.search(r"Step (\d+)", dialog.locator("dl").inner_text())[1])
        expect(dialog).to_contain_text(f"{paused_at - target} steps")
        press(page, f"Roll back to step {target}")
        expect(page.locator("#progress .reached", has_text="Restored")).to_be_visible()
        assert loaded == resyncs == [target]
        if collector.core.queries.run("run").state == "paused":
            press(page, "Resume")
        page.wait_for_function(f"() => {chart(REWARD)}.data?.some((trace) => trace.meta === 'abandoned')")

        press(page, "Stop")
        press(page, "Stop the run")
        expect(page.locator("#heading")).to_contain_text("Stopped")
        page.get_by_role("link", name="Audit trail").click()
        expect(page.locator("tr", has_text=f"Rollback to step {target} requested")).to_contain_text("omar")
    finally:
        quit.set()
        collector.post("run", "stop")
        thread.join(30)


def test_a_dialog_sends_what_it_showed_and_a_stale_one_nothing(collector, visit):
    sender = healthy_run(collector)
    queries = collector.core.queries
    page = visit("runs/run?tab=checkpoints")
    page.locator("tr", has_text="last healthy").get_by_role("button", name="Pin").click()
    expect(page.locator("tr", has_text="Pinned by a person")).to_contain_text("50")
    press(page, "Roll back")
    page.get_by_label("Skip the data").check()
    expect(page.get_by_role("dialog")).to_contain_text("Skip 10 steps of data")
    # By now the collector would choose a later checkpoint, and skip more.
    train(sender, ONSET, 95)
    press(page, "Roll back to step 50")
    (command,) = wait_for(lambda: queries.commands("run"))
    assert (command.to_step, command.remedies.names(), command.remedies.skip_data) == (50, ["skip_data"], 10)
    expect(page.locator("#progress .reached")).to_have_text(["Requested"])
    (order,) = sender.send().orders
    expect(page.locator("#progress .reached")).to_have_text(["Requested", "Delivered"])

    press(page, "Roll back")
    expect(page.get_by_role("dialog")).to_contain_text("Attempt 1 stays")
    obey_rollback(collector, sender, order)
    press(page, re.compile("Roll back to step"))
    expect(page.get_by_text("meant for attempt 1")).to_be_visible()
    assert len(queries.commands("run")) == 1


def test_zoom_is_shared_fetches_detail_and_survives_pushes_and_reloads(collector, visit):
    sender = healthy_run(collector)
    sender.send(*(step_record(step, steady(step)) for step in range(ONSET, 5001)))
    page = visit("runs/run")
    page.wait_for_function(ALL_DRAWN)
    assert page.evaluate(f"{line(NORM)}.x.length") <= 800
    drag_across(page, REWARD, 0.5, 0.6)
    first, last = map(int, re.search(r"from=(\d+)&to=(\d+)", wait_url(page, "from=")).groups())
    every_step = f"() => [{line(NORM)}, {line(REWARD)}].every((trace) => trace?.x.length === {last - first + 1})"
    page.wait_for_function(every_step)
    sender.send(step_record(5001, steady(1)))
    expect(page.locator("#heading")).to_contain_text("Step 5,001")
    assert page.evaluate(f"{chart(NORM)}.layout.xaxis.range") == pytest.approx([first, last], abs=10)
    page.reload()
    page.wait_for_function(every_step)
    page.get_by_role("link", name="Reset zoom").click()
    page.wait_for_function(f"() => {line(NORM)}?.x.at(-1) === 5001")
    page.go_back()
    page.wait_for_function(every_step)
    page.locator(f'[data-chart="{REWARD}"] .nsewdrag').dblclick()
    page.wait_for_function(f"() => {line(NORM)}?.x.at(-1) === 5001")


def wait_url(page, part):
    page.wait_for_function("(part) => location.href.includes(part)", arg=part)
    return page.evaluate("location.href")


def test_a_lost_connection_shows_sends_nothing_and_mends_itself(collector, visit):
    sender = healthy_run(collector)
    page = visit("runs/run?tab=audit", token=collector.core.tokens.create("omar", "operator"))
    expect(page.locator("#connection")).to_have_text("Live")
    collector.stop()
    expect(page.locator("#offline")).to_contain_text("Connection lost")
    press(page, "Pause")
    expect(page.get_by_text("Not sent")).to_be_visible()
    collector.start()
    train(sender, ONSET, ONSET)
    expect(page.locator("#heading")).to_contain_text(f"Step {ONSET}")
    expect(page.locator("#offline")).to_be_empty()
    assert not collector.core.queries.commands("run")
    collector.core.tokens.revoke("omar")
    expect(page.locator("#offline")).to_contain_text("no longer valid")


def test_axis_labels_are_whole_and_an_absurd_range_is_drawn(collector, visit):
    steady_values = {"learning_rate": 1.5e-4, "small": 0.001, "large": 3e7}
    Sender(collector).send(*(step_record(step, steady_values) for step in range(1, 20)))
    page = visit("runs/run")
    page.wait_for_function(ALL_DRAWN)
    room = "(label) => label.getBoundingClientRect().left - label.closest('.plot').getBoundingClientRect().left"
    assert min(page.locator(".ytick text").evaluate_all(f"(labels) => labels.map({room})")) >= 0
    page.goto(f"{page.url}?from={'9' * 17}")
    expect(page.locator("[data-drawn=empty]")).to_have_count(3)


def test_a_phone_shows_what_happened_and_the_checkpoints_buttons(collector, visit):
    healthy_run(collector)
    page = visit("runs/run?tab=checkpoints", viewport={"width": 375, "height": 1200})
    expect(page.get_by_role("button", name="Roll back here").first).to_be_in_viewport(ratio=1)
    page.get_by_role("link", name="Audit trail").click()
    expect(page.locator("td", has_text="Started.")).to_be_in_viewport(ratio=1)


def test_an_incident_is_handled_on_a_dark_phone(collector, visit):
    break_run(healthy_run(collector, name="a-very-long-name-" * 8))
    phone = {"viewport": {"width": 375, "height": 800}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"}
    page = visit("", **phone)
    for link in (page.locator("a.run-row"), page.get_by_role("link", name="Open the incident")):
        link.wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        link.click()
    press(page, "Acknowledge")
    expect(page.locator("#heading")).to_contain_text("acknowledged by owner")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    press(page, "Silence")
    page.get_by_role("menuitem", name="for 1 hour").click()
    press(page, "Unsilence")
    expect(page.locator("#progress")).to_be_empty()
    press(page, "Silence")
    page.get_by_role("menuitem", name="false alarm").click()
    expect(page.locator("#heading")).to_contain_text("False alarm")
    assert collector.core.queries.run("run").severity is None

    expect(page.locator("html")).to_have_attribute("data-mantine-color-scheme", "dark")
    press(page, "Switch between light and dark")
    expect(page.locator("html")).to_have_attribute("data-mantine-color-scheme", "light")


def test_search_and_compare_under_a_prefix_with_markup_in_names(visit, tmp_path):
    markup = "<a href='/x'><b>bold</b></a>%{y}"
    with Live(f"sqlite:///{tmp_path / 'other.db'}", public_url="http://127.0.0.1/steadyrun") as live:
        healthy_run(live, "one", markup, config={"note": markup}).send(step_record(ONSET, {markup: 1.0}))
        healthy_run(live, "two", "second")
        page = visit("", base=f"{live.url}/steadyrun")
        expect(page.locator("a.run-row")).to_have_count(2)
        search = page.get_by_label("Search by name or id")
        for keys in ("bo", "ld"):
            search.press_sequentially(keys)
            wait_url(page, keys)
            expect(page.locator(".run-name b")).to_have_text([markup])
        expect(search).to_have_value("bold")
        expect(search).to_be_focused()
        page.locator("a.run-row").click()
        expect(page.locator("h1")).to_have_text(markup)
        expect(page.locator(".chart h3").last).to_have_text(markup)

        page.locator("#buttons").get_by_role("link", name="Compare").click()
        page.get_by_placeholder("Add a run").click()
        page.get_by_role("option", name="second").click()
        page.keyboard.press("Escape")
        wait_url(page, "two")
        page.wait_for_function(f"() => {chart(REWARD)}?.data?.filter((trace) => trace.meta === 'line').length === 2")
        expect(page.locator("tr", has_text="note")).to_contain_text(markup)
        page.locator(f'[data-chart="{REWARD}"] .nsewdrag').hover()
        expect(page.locator(f'[data-chart="{REWARD}"] .hoverlayer')).to_contain_text(markup)
