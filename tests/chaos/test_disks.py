"""Full disks and damaged files."""

import errno
import resource
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support import wait_for


class Disk:
    """A small tmpfs. Where mounting is not allowed, a limit on file size makes a process's writes fail instead."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder]
        self.real = subprocess.run(mount, capture_output=True).returncode == 0

    def fill(self):
        if self.real:
            with (self.folder / "ballast").open("ab", buffering=0) as ballast, pytest.raises(OSError) as refusal:
                while True:
                    ballast.write(bytes(1 << 20))
            assert refusal.value.errno == errno.ENOSPC

    @contextmanager
    def full(self, process):
        if self.real:
            self.fill()
            yield
            (self.folder / "ballast").unlink()
        else:
            psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
            yield
            if process.status is None:
                psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@pytest.fixture
def disk(world):
    disk = Disk(world.folder / "disk")
    yield disk
    if disk.real:
        subprocess.run(["umount", "--lazy", disk.folder], check=True)


@pytest.mark.chaos
def test_the_collectors_disk_fills(world, disk):
    world.database_url = f"sqlite:///{disk.folder}/collector.db"
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    for restart in (False, True):
        warnings = trainer.said.count("waits on disk")
        # A write-ahead log that has grown is used again, and would hide the full disk for minutes.
        with closing(sqlite3.connect(disk.folder / "collector.db", timeout=60)) as db:
            wait_for(lambda: db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] == 0)
        with disk.full(world.collector):
            wait_for(lambda: trainer.said.count("waits on disk") > warnings)  # noqa: B023
            trainer.expect("step", 50)
            world.check()
            if restart:
                world.collector.kill()
        if restart:
            world.start_collector()
        world.catch_up(trainer)
        world.check()
    world.finish(trainer)
    world.check()


@pytest.mark.parametrize(
    "hardship", ["none", *(pytest.param(each, marks=pytest.mark.chaos) for each in ("outage", "kill"))]
)
def test_the_trainers_disk_fills(world, disk, hardship):
    if hardship == "kill" and not disk.real:
        pytest.skip("the room that the checkpoint folder keeps for its record is no help against a limit on file size")
    world.home, world.checkpoints = disk.folder / "node", disk.folder / "ckpt"
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    with disk.full(trainer):
        # Retention frees some of it again.
        wait_for(lambda: disk.fill() or "was not saved" in trainer.said)
        world.check()
        assert world.outcome(world.command("pause")) == "done"
        disk.fill()
        assert world.outcome(world.command("rollback")) == "done"
        if hardship == "outage":
            world.collector.kill()
            trainer.expect("step", 50)
            world.start_collector()
        elif hardship == "kill":
            (remedied,) = trainer.events("loaded")
            trainer.kill()
            trainer = world.start_trainer()
            world.catch_up(trainer)
            assert trainer.events("loaded")[0]["seeds"] == remedied["seeds"] != []
        world.catch_up(trainer)
        world.check()
    step = world.get()["step"]
    wait_for(lambda: any(each["step"] > step for each in world.healthy()))
    world.finish(trainer)
    assert "checkpoint" in [each["kind"] for each in world.get("events")]
    world.check()


def spoil(world, path, how):
    data = bytearray(path.read_bytes())
    if how == "cut":
        del data[-world.random.randint(1, 40) :]
    elif how == "zeroed":
        data[-40:] = bytes(40)
    elif how == "flipped":
        data[world.random.randrange(len(data) // 4, len(data) // 2)] ^= 16
    path.write_bytes(data)


@pytest.mark.chaos
@pytest.mark.parametrize("how", ["cut", "zeroed", "flipped"])
def test_a_damaged_spool_costs_only_the_damaged_steps(world, how):
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    world.collector.kill()
    trainer.expect("step", 60)
    trainer.kill()
    spoil(world, max(world.home.glob("spool/run/*/*.batch")), how)
    world.start_collector()
    assert "damaged" in world.steadyrun("upload")
    arrived = set(world.get("series", name="ticket")["values"])
    lost = [each["ticket"] for each in trainer.events("step") if each["ticket"] not in arrived]
    assert len(lost) < 30
    # What is missing before the last step that arrived is on record.
    assert ("gap" in [each["kind"] for each in world.get("events")]) == (min(lost, default=max(arrived)) < max(arrived))
    world.start_trainer()
    world.earn_checkpoint()
    world.check(lost=lost)


@pytest.mark.chaos
def test_a_damaged_checkpoint_is_passed_over_by_a_restart_and_by_a_rollback(world):
    world.start_collector()
    trainer = world.start_trainer(ranks=2)
    damaged = []
    for how, pattern in [("flipped", "*.distcp"), ("cut", "*.distcp"), ("zeroed", "**/manifest.json")]:
        world.earn_checkpoint()
        world.finish(trainer)
        newest = max(world.healthy(), key=lambda each: each["step"])
        damaged.append(newest["id"])
        spoil(world, max(Path(newest["path"]).glob(pattern), key=lambda path: path.stat().st_size), how)
        trainer = world.start_trainer(ranks=2)
        world.catch_up(trainer)
        assert trainer.events("loaded")[0]["step"] < newest["step"]
        world.check(damaged=damaged)
    world.earn_checkpoint()
    assert world.outcome(world.command("pause")) == "done"
    newest = max(world.healthy(), key=lambda each: each["step"])
    spoil(world, max(Path(newest["path"]).glob("*.distcp"), key=lambda path: path.stat().st_size), "cut")
    assert world.outcome(world.command("rollback", checkpoint_id=newest["id"])) == "failed"
    assert world.outcome(world.command("rollback")) == "done"
    assert trainer.events("loaded")[-1]["step"] < newest["step"]
    world.finish(trainer)
    world.check(damaged=[*damaged, newest["id"]])


@pytest.mark.chaos
def test_a_node_that_cannot_see_the_checkpoints_costs_none_of_them(world):
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    world.finish(trainer)
    healthy = world.healthy()
    trainer = world.start_trainer(ranks=2, blind_rank=1)
    for rank in world.lives[-1]:
        rank.allowed = {1, -signal.SIGABRT}
        assert rank.wait()
    assert "cannot be read" in trainer.said
    trainer = world.start_trainer()
    world.catch_up(trainer)
    assert trainer.events("loaded")[0]["step"] == max(each["step"] for each in healthy)
    world.check()


@pytest.mark.chaos
def test_a_rollback_waits_for_a_file_system_that_is_away(world):
    mount, world.checkpoints = world.folder / "mount", world.folder / "mount/ckpt"
    (world.folder / "server-side").mkdir()
    mount.symlink_to("server-side")
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    assert world.outcome(world.command("pause")) == "done"
    wait_for(lambda: not world.ledger()["partial"])
    mount.unlink()
    world.checkpoints.mkdir(parents=True)
    world.switch("poison")
    assert world.outcome(world.command("resume")) == "done"
    wait_for(lambda: world.get()["state"] == "paused")
    assert "cannot be read" in world.get()["state_detail"]
    mount.rename(world.folder / "under the mount")
    mount.symlink_to("server-side")
    world.command("resume")
    wait_for(lambda: trainer.events("loaded"))
    world.earn_checkpoint()
    assert [each["state"] for each in world.get("commands")] == ["done", "done", "failed", "done", "done"]
    world.check()


@pytest.mark.chaos
def test_a_spool_of_garbage_does_not_silence_the_next_trainer(world):
    trainer = world.start_trainer()
    trainer.expect("step", 12)
    world.finish(trainer)
    for path in world.home.glob("spool/run/*/*"):
        path.write_bytes(b"\xff" + world.random.randbytes(path.stat().st_size))
    world.start_collector()
    world.start_trainer()
    world.earn_checkpoint()
    assert not list(world.home.glob("spool/run/*/url"))[1:]
    world.check(lost=[each["ticket"] for each in trainer.events("step")])
