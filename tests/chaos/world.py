"""One run, its collector and its trainers, each a process that a test can start, steer and kill."""

import itertools
import json
import os
import random
import signal

import httpx

from tests.chaos.forks import Process
from tests.chaos.promises import Promises
from tests.support import TOKEN, wait_for

RUN = "run"


class World:
    def __init__(self, forks, folder, seed):
        self._forks, self.folder, self._numbers = forks, folder, itertools.count(1)
        self.random = random.Random(seed)
        # A port that conftest holds for this test.
        self.url = self.trainer_url = os.environ["STEADYRUN_URL"]
        self.home, self.checkpoints, self.switches = folder / "node", folder / "ckpt", folder / "switches"
        self.database_url = f"sqlite:///{folder}/collector.db"
        self.switches.mkdir()
        self.processes, self.lives = [], []
        self.collector = None
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, timeout=60, verify=False
        )
        self.check = Promises(self).check

    def spawn(self, module, home=None, url=None, **arguments):
        environment = {
            "STEADYRUN_HOME": str(home or self.home),
            "STEADYRUN_URL": url or self.trainer_url,
            "STEADYRUN_TOKEN": TOKEN,
        }
        fifo = self.folder / f"output-{next(self._numbers)}"
        self.processes.append(Process(self._forks, fifo, f"tests.chaos.{module}", arguments, environment))
        return self.processes[-1]

    def launch_collector(self, **options):
        words = ["serve", "--port", self.url.rpartition(":")[2], "--database-url", self.database_url]
        self.collector = self.spawn("command", self.folder / "server", words=words, **options)
        return self.collector

    def start_collector(self, **options):
        def ready():
            assert self.collector.status is None, self.collector.said
            return "Dashboard:" in self.collector.said

        self.launch_collector(**options)
        wait_for(ready)
        self.http.get("/healthz").raise_for_status()

    def start_trainer(self, ranks=1, folder=None, home=None, **options):
        """Returns rank 0. `lives[-1]` has all the ranks."""
        life = len(self.lives) + 1
        options |= {"life": life, "folder": str(folder or self.checkpoints), "switches": str(self.switches)}
        self.lives.append(
            [self.spawn("trainer", home, rank=rank, ranks=ranks, run_id=RUN, **options) for rank in range(ranks)]
        )
        return self.lives[-1][0]

    def finish(self, trainer):
        life = next(number for number, ranks in enumerate(self.lives, 1) if trainer in ranks)
        self.switch(f"finish-{life}")
        assert [rank.wait() for rank in self.lives[life - 1]] == [0] * len(self.lives[life - 1]), trainer.said

    def terminate(self, process):
        process.allowed.add(-signal.SIGTERM)
        os.kill(process.pid, signal.SIGTERM)
        return process.wait()

    def switch(self, name, on=True):
        if on:
            (self.switches / name).touch()
        else:
            (self.switches / name).unlink()

    def steadyrun(self, *words, home=None, code=0):
        """What the command prints on the trainer's machine."""
        process = self.spawn("command", home, words=list(map(str, words)))
        process.allowed = {code}
        assert process.wait() == code, process.said
        return process.said

    def get(self, part="", **params):
        """The run or one of its parts; empty while the collector knows of no such run."""
        answer = self.http.get(f"/api/v1/runs/{RUN}/{part}".rstrip("/"), params=params)
        if answer.status_code == 404:
            return {"": None, "series": {"steps": [], "values": []}}.get(part, [])
        body = answer.raise_for_status().json()
        return body.get(part, body) if part else body

    def command(self, action, **body):
        """Its reason, and a rollback's seed, are its own, so that the trainer's log shows how often it ran."""
        number = next(self._numbers)
        body = (
            {"reason": f"number {number}"} | ({"remedies": {"reseed": number}} if action == "rollback" else {}) | body
        )
        answer = self.http.post(f"/api/v1/runs/{RUN}/{action}", json=body)
        assert answer.is_success, answer.text
        return answer.json()["id"]

    def outcome(self, command_id):
        def ended():
            command = next(each for each in self.get("commands") if each["id"] == command_id)
            return command["finished_at"] and command["state"]

        return wait_for(ended)

    def healthy(self):
        found = self.get("checkpoints", deleted=False)
        return [each for each in found if each["health"] == "healthy" and each["available"] and each["on_lineage"]]

    def earn_checkpoint(self):
        """Wait until the trainer's present attempt has a healthy checkpoint of its own."""
        self.catch_up(self.lives[-1][0])
        attempt = self.get()["attempt"]
        wait_for(lambda: any(each["attempt"] >= attempt and each["kind"] == "periodic" for each in self.healthy()))

    def catch_up(self, trainer):
        """Wait until the run's history has a step that the trainer took just now."""

        def arrived():
            assert trainer.status is None, trainer.said
            tickets = self.get("series", name="ticket")["values"]
            return {each["ticket"] for each in trainer.events("step")[taken:]} & set(tickets)

        taken = len(trainer.events("step"))
        wait_for(arrived)

    def ledger(self):
        return json.loads((self.checkpoints / "steadyrun.json").read_text())

    def close(self):
        self.http.close()
        for process in self.processes:
            process.kill()
        for process in self.processes[-8:]:
            print(f"--- {process.pid} ended with {process.status}\n{process.said[-3000:]}")
