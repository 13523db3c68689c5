from collections.abc import Iterator
from pathlib import Path

from trainer_agent import Agent
from trainer_agent.delivery.client import Client


class Driver:
    """The collector is a process of its own, named by the environment."""

    def __init__(self, folder: Path) -> None:
        self.agent = Agent("benchmark")
        self.log = self.agent.log
        self._client, self._path = Client(), f"/api/v1/runs/{self.agent.run_id}"

    def finish(self) -> None:
        self.agent.close()
        if (state := self._client.request("GET", self._path)["state"]) != "finished":
            raise RuntimeError(f"the agent has closed, but the collector shows its run as {state}")

    def read(self) -> Iterator[tuple[str, int, float]]:
        for name in self._client.request("GET", self._path)["series"]:
            series = self._client.request("GET", f"{self._path}/series?name={name}")
            yield from ((name, *point) for point in zip(series["steps"], series["values"], strict=True))
