"""The long run's page in headless Chromium, which shares the cores with the collector."""

import statistics
import time
from collections.abc import Callable, Iterator

from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.scale.population import Site
from tests.dashboard.browser import ALL_DRAWN, chart, drag_across, launch, line

REWARD = "lines:reward"
VISITS = 3


def seconds(action: Callable[[], object], page: Page, until: str) -> float:
    started = time.perf_counter()
    action()
    page.wait_for_function(until, timeout=120_000)
    return time.perf_counter() - started


def visit(browser: Browser, site: Site) -> dict[str, float]:
    """One new browser profile's way through the dashboard."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    link, trainer = f"{site.served.url}/ui/runs/long?token={site.served.token}", site.trainers["long"]
    step = trainer.step + 1
    times = {"Open the run, nothing cached": seconds(lambda: page.goto(link, wait_until="commit"), page, ALL_DRAWN)}
    page.goto("about:blank")
    times["Open it again"] = seconds(lambda: page.goto(link, wait_until="commit"), page, ALL_DRAWN)
    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_placeholder("Search by name or id").fill("long")
    row = page.locator("a.run-row:has-text('long')")
    page.wait_for_function("() => document.querySelectorAll('a.run-row').length === 1")
    times["Open it from the list of runs"] = seconds(row.click, page, ALL_DRAWN)
    arrived = f"() => {line(REWARD)}.x.at(-1) === {step}"
    times["From sending a step to its point on a chart"] = seconds(lambda: trainer.train(1), page, arrived)
    drag_across(page, REWARD, 0.5, 0.6)
    detailed = f"() => {line(REWARD)}.x[0] > {step // 4} && {chart(REWARD)}.layout.xaxis.range[0] > {step // 4}"
    times["From a zoom to its detail"] = seconds(lambda: None, page, detailed)
    page.context.close()
    return times


def measure(site: Site) -> Iterator[tuple[str, float, str]]:
    with sync_playwright() as playwright:
        browser = launch(playwright)
        visits = [visit(browser, site) for _ in range(VISITS)]
        browser.close()
    for name in visits[0]:
        yield name, statistics.median(each[name] for each in visits), "s"
