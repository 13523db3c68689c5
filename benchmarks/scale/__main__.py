"""Time every endpoint, page and command at usual and ten times usual size, and print a Markdown table."""

import argparse
import sys
from collections import defaultdict

from benchmarks.results import figure, markdown
from benchmarks.scale import browser, commands, endpoints, logs, pages, watching
from benchmarks.scale.population import USUAL, populate
from benchmarks.serving import serve

# Each yields (work, figure, unit). Deleting must come last.
GROUPS = {
    "pages": pages.measure,
    "browser": browser.measure,
    "endpoints": endpoints.measure,
    "watching": watching.measure,
    "commands": commands.measure,
    "logs": logs.measure,
    "deleting": endpoints.measure_deleting,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="only the usual size")
    options = parser.parse_args()
    if unknown := [name for name in options.groups if name not in GROUPS]:
        parser.error(f"no group is called {', '.join(unknown)}; choose from {', '.join(GROUPS)}")
    sizes = {"Usual": USUAL} | ({} if options.quick else {"Ten times": USUAL.times(10)})
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for size in sizes.values():
        with serve() as served:
            site = populate(served, size)
            for group in [name for name in GROUPS if name in (options.groups or GROUPS)]:
                for work, value, unit in GROUPS[group](site):
                    rows[group, work].append(figure(value, unit))
                    print(f"{work}: {figure(value, unit)}", file=sys.stderr)
    print(markdown(["Group", "Work", *sizes], ([*key, *figures] for key, figures in rows.items())))


if __name__ == "__main__":
    main()
