from collections.abc import Iterator
from pathlib import Path

from aim import Run


class Driver:
    """A local repository, which is its default and far quicker than its server."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._run = str(folder), Run(repo=str(folder))
        self.log = self._run.track

    def finish(self) -> None:
        self._run.close()

    def read(self) -> Iterator[tuple[str, int, float]]:
        for metric in Run(self._run.hash, repo=self._folder).metrics():
            yield from ((metric.name, step, value) for step, (value, *_) in metric.data.items())
