"""Rollbacks from host memory. Where a test blanks the tensor files, only a snapshot can have given the right state."""

import math
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.agent.launching import run_two_ranks
from tests.agent.training import Operator, Trainer
from tests.support import wait_for
from trainer_agent import Agent
from trainer_agent.protocol import Verdict
from trainer_agent.recovery import memory
from trainer_agent.recovery.checkpoints import likely_targets
from trainer_agent.recovery.snapshots import RESERVE
from trainer_agent.recovery.torch_state import TorchState, all_finite


def blank_tensor_files(checkpoint):
    files = list(Path(checkpoint).glob("*.distcp"))
    assert files
    for file in files:
        file.write_bytes(bytes(file.stat().st_size))


def saved(state, tmp_path, names, **options):
    objects, folders = TorchState(state, **options), [tmp_path / name for name in names]
    objects.keep(folders)
    for folder in sorted(folders):
        objects.save(folder).result()
    return objects


def held(objects, tmp_path, names):
    found = "".join(name for name in names if objects.pin(tmp_path / name))
    objects.unpin()
    return found


def test_two_rollbacks_to_one_snapshot_replay_the_unguarded_run_bit_for_bit(collector, tmp_path):
    reference, target = Trainer(), 10
    expected = reference.unguarded(20)
    trainer, ran = Trainer(), []
    with Agent("test", wait_for_verdict=True) as agent:
        agent.checkpoints(tmp_path / "ckpt", state=trainer.state)
        operator = Operator(collector, agent)
        for step, batch in agent.batches(trainer.loader, 20):
            ran.append((step, trainer.step(agent, batch)))
            if step in (17, 18):
                blank_tensor_files(operator.checkpoint(target)["path"])
                operator.at(step, "rollback", checkpoint_id=operator.checkpoint(target)["id"], remedies=[])
    assert [each.to_step for each in agent.rollbacks] == [target, target]
    assert all(loss == expected[step - 1] for step, loss in ran)
    assert torch.equal(trainer.weights(), reference.weights())
    kinds = [each["kind"] for each in collector.get(agent.run_id, "checkpoints")]
    assert kinds.count("postmortem") == 2


@pytest.mark.slow
def test_ranks_restore_from_memory_together_or_from_disk_together(collector, tmp_path):
    seen = run_two_ranks("snapshot_ranks.py", tmp_path, timeout=250)
    for kind in ("ddp", "fsdp1", "fsdp2"):
        for each in (rank[kind] for rank in seen):
            assert each["sources"] == ["memory", "memory", "disk"], kind
            assert each["ran"][2:10] == each["ran"][2:4] * 4, kind
        assert seen[0][kind]["ran"][-1][2] != seen[1][kind]["ran"][-1][2], "the buffers must differ to prove anything"
    assert [rank["kept"] for rank in seen] == [[True, False]] * 2


def test_with_room_for_one_it_is_the_last_healthy_and_not_the_newest(collector, tmp_path):
    trainer = Trainer()
    trainer.state["ballast"] = torch.zeros(250_000)
    with Agent("test", wait_for_verdict=True) as agent:
        agent.checkpoints(tmp_path / "ckpt", state=trainer.state, memory_gb=0.0015)
        for step, batch in agent.batches(trainer.loader, 20):
            if step == 8 and not agent.rollbacks:
                blank_tensor_files(Operator(collector, agent).checkpoint(0)["path"])
            trainer.step(agent, batch, math.nan if step >= 11 and not agent.rollbacks else 1)
    assert [each.to_step for each in agent.rollbacks] == [0]
    assert [each["state"] for each in collector.get(agent.run_id, "commands")] == ["done"]


def test_memory_and_disk_give_the_same_bits_and_share_nothing_with_the_trainer(tmp_path):
    trainer = Trainer()
    trainer.unguarded(2)
    odd = {
        "half": torch.randn(3, 5).bfloat16().t(),
        "flags": torch.rand(7) > 0.5,
        "empty": torch.zeros(0, 2),
        "nan": torch.tensor(math.nan),
        "pages": torch.randn(5000),
        "list": [1],
    }
    state = trainer.state | {"odd": odd, "generator": torch.Generator().manual_seed(1)}
    objects = saved(state, tmp_path, "a")

    def load_and_spoil():
        trainer.optimizer.state.clear()  # Now it adopts the tensors that the load gives it.
        objects.load(tmp_path / "a")
        objects.unpin()
        moments = [each for kept in trainer.optimizer.state.values() for each in kept.values()]
        tensors = [*trainer.model.state_dict().values(), *moments, *list(odd.values())[:-1]]
        seen = [(each.dtype, each.shape, each.stride(), each.flatten().view(torch.uint8).tolist()) for each in tensors]
        seen += [odd["list"].pop(), torch.rand((), generator=state["generator"]).item()]
        for each in tensors:
            each.zero_()
        return seen

    from_disk = load_and_spoil()
    blank_tensor_files(tmp_path / "a")
    for _ in range(2):
        assert objects.pin(tmp_path / "a")
        assert load_and_spoil() == from_disk


def test_the_budget_goes_to_the_likeliest(tmp_path, monkeypatch):
    state = {"weight": torch.ones(250_000)}
    assert held(saved(state, tmp_path / "set", "cab", memory_gb=0.0025), tmp_path / "set", "abc") == "ac"
    assert held(saved(state, tmp_path / "off", "a", memory_gb=0), tmp_path / "off", "a") == ""
    monkeypatch.setattr(memory, "available", lambda: RESERVE + 3_000_000)
    assert held(saved(state, tmp_path / "default", "ba"), tmp_path / "default", "ab") == "b"
    monkeypatch.setattr(memory, "available", lambda: RESERVE - 1)
    assert held(saved(state, tmp_path / "short", "a", memory_gb=100), tmp_path / "short", "a") == ""


def test_under_pressure_the_memory_goes_back_but_for_a_pinned_snapshot(tmp_path, monkeypatch):
    weight = torch.ones(5_000_000)
    objects = saved({"weight": weight}, tmp_path, "abc")
    assert objects.pin(tmp_path / "c")
    before = psutil.Process().memory_info().rss
    monkeypatch.setattr(memory, "available", lambda: 0)
    wait_for(lambda: before - psutil.Process().memory_info().rss > 1.5 * weight.nbytes)
    blank_tensor_files(tmp_path / "c")
    weight.zero_()
    objects.load(tmp_path / "c")
    assert weight.eq(1).all()
    before = psutil.Process().memory_info().rss
    objects.unpin()
    wait_for(lambda: before - psutil.Process().memory_info().rss > 0.5 * weight.nbytes)


def test_a_save_reuses_the_memory_of_a_snapshot_that_is_no_longer_wanted_and_of_no_other(tmp_path):
    weight = torch.zeros(1000)
    objects = saved({"weight": weight}, tmp_path, "ab")
    block = objects._shelf._held[tmp_path / "b"].block
    assert objects.pin(tmp_path / "a")
    objects.keep([tmp_path / "c"])
    weight.fill_(1)
    objects.save(tmp_path / "c").result()
    assert objects._shelf._held[tmp_path / "c"].block is block
    objects.load(tmp_path / "a")
    assert weight.eq(0).all()


def test_a_state_that_is_dropped_takes_its_snapshots_and_their_thread_along(tmp_path):
    others = set(threading.enumerate())
    objects = saved({"weight": torch.ones(3)}, tmp_path, "a")
    (watcher,) = (each for each in set(threading.enumerate()) - others if each.name == "steadyrun-memory")
    del objects
    wait_for(lambda: not watcher.is_alive())


def test_a_forked_worker_holds_no_part_of_a_snapshot():
    block = memory.allocate(1)
    block[0] = 1
    if not (child := os.fork()):
        os._exit(block[0])
    assert (os.waitpid(child, 0)[1], block[0]) == (0, 1)


@pytest.mark.parametrize(
    ("healths", "wanted"),
    [
        ("", "+"),
        ("hhhpp", "234+1"),
        ("hhtt", "1+0"),
        ("hphp", "23+0"),
        ("hhaap", "14+0"),
        ("hhm", "1+0"),
        ("h" + "?" * 9, "03456789+"),
    ],
)
def test_where_a_rollback_may_go(healths, wanted):
    """Healthy, probation, tainted; abandoned, post-mortem, not judged. + is the one that is being saved."""
    names = {"h": "healthy", "a": "healthy", "p": "probation", "t": "tainted"}
    entries = [
        SimpleNamespace(record=SimpleNamespace(id=str(n), restorable=each != "m"), health=None, abandoned=each == "a")
        for n, each in enumerate(healths)
    ]
    verdicts = {str(n): Verdict(health=names[each], keep=True) for n, each in enumerate(healths) if each in names}
    assert "".join(likely_targets(entries, verdicts, ["+"])) == wanted


@pytest.mark.parametrize(
    ("own", "mount", "files", "expected"),
    [
        ("0::/", "/ - cgroup2", {}, 1000 << 10),
        (
            "0::/job/task",
            "/ - cgroup2",
            {"job/task/memory.max": "max", "job/memory.max": 900, "job/memory.current": 700},
            230,
        ),
        ("0::/", "/ - cgroup2", {"memory.max": 900, "memory.high": 800, "memory.current": 700}, 130),
        ("4:memory:/box/1", "/box/1 - cgroup", {"memory.limit_in_bytes": 500, "memory.usage_in_bytes": 400}, 107),
        ("0::/", "/ - cgroup2", {"memory.max": 900}, 0),
    ],
)
def test_available_memory_is_the_tightest_limit(tmp_path, own, mount, files, expected):
    root, _, kind = mount.split()
    stat = "anon 5\nfile 99\nactive_file 10\ninactive_file 20\ntotal_inactive_file 7\n"
    contents = {f"sys/{name}": str(value) for name, value in files.items()}
    contents |= {str(Path(name).with_name("memory.stat")): stat for name in contents}
    contents["meminfo"] = "MemTotal:  4000 kB\nMemAvailable:  1000 kB\n"
    contents["self/cgroup"] = f"3:cpu:/other\n{own}\n"
    contents["self/mountinfo"] = f"40 36 0:36 {root} {tmp_path}/sys rw shared:1 - {kind} cgroup rw\n"
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available(tmp_path) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38])
def test_one_bad_weight_is_found(dtype, value):
    model = torch.nn.Linear(300, 300, dtype=dtype)
    model.weight.data[171, 13] = value
    assert all_finite([model]) == math.isfinite(value)


@pytest.mark.parametrize("memory_gb", [-1, math.nan, "8GB", True])
def test_a_wrong_budget_is_refused(tmp_path, memory_gb):
    with Agent("test") as agent, pytest.raises(ValueError, match="gigabytes"):
        agent.checkpoints(tmp_path / "ckpt", state={"a": {}}, memory_gb=memory_gb)
