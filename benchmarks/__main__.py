"""Measure Steadyrun against its targets, and print one Markdown table."""

import argparse
import json
import os
import sys
import time
import traceback
from pathlib import Path

from benchmarks.parts import PARTS, measure
from benchmarks.results import Result, table


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="small sizes and few rounds")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the raw figures here")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is called {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    results: dict[str, list[Result]] = {}
    failed = []
    for part in options.parts or PARTS:
        started = time.monotonic()
        try:
            results[part] = measure(part, options.quick)
        except Exception:
            traceback.print_exc()
            failed.append(part)
        print(f"{part}: {time.monotonic() - started:.0f} s, load average {os.getloadavg()[0]:.1f}", file=sys.stderr)
    print(table(result for each in results.values() for result in each))
    if options.json:
        figures = {part: [result.as_dict() for result in each] for part, each in results.items()}
        options.json.write_text(json.dumps(figures, indent=1, default=float) + "\n")
    if failed:
        print(f"Failed, and missing from the table: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
