from collections.abc import Iterator
from pathlib import Path

import trackio
from trackio.sqlite_storage import SQLiteStorage


class Driver:
    """Local mode, its default and its fastest: a thread writes straight to SQLite."""

    def __init__(self, folder: Path) -> None:
        self.log = trackio.init(project="benchmark", name="run").log

    def finish(self) -> None:
        trackio.finish()

    def read(self) -> Iterator[tuple[str, int, float]]:
        for row in SQLiteStorage.get_logs("benchmark", "run"):
            yield from ((name, row["step"], value) for name, value in row.items())
