"""Driving Chromium, for the tests and the benchmark."""

import shutil

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
ALL_DRAWN = """() => {
    const plots = [...document.querySelectorAll(".plot")].filter((p) => p.getBoundingClientRect().top < innerHeight);
    return plots.length && plots.every((plot) => plot.dataset.drawn);
}"""


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def launch(playwright):
    executable = find_chromium()
    assert executable, "Chromium is not on PATH; scripts/install-services installs it"
    return playwright.chromium.launch(executable_path=executable, args=OFFLINE)


def chart(key):
    """A script's expression for the element that Plotly draws this chart into."""
    return f"""document.querySelector('[data-chart="{key}"]')"""


def line(key):
    return f"{chart(key)}?.data?.find((trace) => trace.meta === 'line')"


def drag_across(page, key, start, end):
    """From one fraction of the chart's width to another."""
    plot = page.locator(f'[data-chart="{key}"] .nsewdrag')
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    y = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + box["width"] * start, y)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * end, y, steps=3)
    page.mouse.up()
