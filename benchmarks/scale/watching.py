"""What being watched costs a collector whose runs are all sending. Watchers share its interpreter with ingest."""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.scale.pages import open_tab
from benchmarks.scale.population import Site
from benchmarks.serving import Served, cpu_seconds, serve
from benchmarks.timing import seconds
from dashboard.pages.fleet import PER_PAGE

SECONDS = 10
# Runs that are on no screen send only this often, which keeps them from showing as lost.
QUIET_SECONDS = 20
TABS = {
    "a tab on the list of runs": [""],
    "a tab on the long run": ["runs/long"],
    "a tab on the wide run": ["runs/wide"],
    "ten tabs on the long run": ["runs/long"] * 10,
}


def core_share(site: Site, watched: Served) -> float:
    """The CPU of `watched`, in percent of a core, while the runs on show send a step a second."""
    listed = [each["id"] for each in site.served.get("runs", limit=PER_PAGE)["runs"]]
    shown = [site.trainers[name] for name in {*listed, "long", "wide"}]
    others = [each for each in site.trainers.values() if each not in shown]
    cpu, started = cpu_seconds(watched.process), time.monotonic()
    for second in range(SECONDS):
        due = shown + others[(int(started) + second) % QUIET_SECONDS :: QUIET_SECONDS]
        for turn, trainer in enumerate(due):
            time.sleep(max(0, started + second + turn / len(due) - time.monotonic()))
            trainer.train(1)
    return 100 * (cpu_seconds(watched.process) - cpu) / (time.monotonic() - started)


@contextmanager
def scraped_without_rest(site: Site) -> Iterator[None]:
    done = threading.Event()

    def scrape() -> None:
        while not done.is_set():
            site.served.http.get("/metrics").raise_for_status()

    thread = threading.Thread(target=scrape)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def ingest_seconds(site: Site) -> float:
    return statistics.median(seconds(partial(site.trainers["run-0"].train, 1)) for _ in range(40))


def measure(site: Site) -> Iterator[tuple[str, float, str]]:
    # The tabs get a collector of their own on the same database, or the noise of ingest would drown their cost.
    with serve(home=site.served.home) as watched:
        for trainer in site.trainers.values():
            trainer.train(1)
        idle = core_share(site, watched)
        for name, paths in TABS.items():
            with ExitStack() as tabs:
                for path in paths:
                    tabs.enter_context(open_tab(watched, path))
                yield f"Share of a core for {name}", core_share(site, watched) - idle, "%"
    yield "A step's ingest", ingest_seconds(site), "s"
    with scraped_without_rest(site):
        yield "A step's ingest during a scrape", ingest_seconds(site), "s"
