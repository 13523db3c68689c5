"""Layouts, our links to them, and the change to a saved schedule."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from monitor.supervisor import schedules
from monitor.supervisor.vault import Vault, finished_saves
from tests.supervisor.saves import save_hf, save_nemo, save_verl, write
from trainer_agent.protocol import Remedies, Verdict

SAVES = [save_hf, save_verl, save_nemo]


def usable(root):
    return [each.step for each in finished_saves(root) if not each.layout.lacks(each.folder)]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def keep(vault, save, step):
    save(vault.root, step, f"weights {step}")
    return vault.protect(finished_saves(vault.root)[-1], "attempt", "periodic")


@pytest.mark.parametrize("save", SAVES)
def test_a_checkpoint_without_any_one_of_its_files_is_not_usable(tmp_path, save):
    folder = save(tmp_path, 10)
    assert usable(tmp_path) == [10]
    for name in contents(folder):
        (folder / name).rename(tmp_path / "away")
        assert usable(tmp_path) == [], name
        (tmp_path / "away").rename(folder / name)


def test_saves_that_are_under_way_are_not_usable(tmp_path):
    write(save_hf(tmp_path, 1), {"trainer_state.json": '{"global_st'})
    write(save_hf(tmp_path, 2), {"model.safetensors.index.json": '{"weight_map": {"a": "model-2-of-2.safetensors"}}'})
    write(save_hf(tmp_path, 3), {"trainer_state.json": "[]"})
    write(save_hf(tmp_path, 4), {"model.safetensors.index.json": "{}"})
    save_nemo(tmp_path, 5).rename(tmp_path / "tmp_step_5")
    save_verl(tmp_path, 6)
    # The number is high enough, but from before this save.
    os.utime(
        write(tmp_path, {"latest_checkpointed_iteration.txt": "900"}) / "latest_checkpointed_iteration.txt", (1, 1)
    )
    write(tmp_path, {"checkpoint-best/model.safetensors": "", "step_7": ""})
    assert usable(tmp_path) == []


@pytest.mark.parametrize("links", [True, False], ids=["links", "copies"])
@pytest.mark.parametrize("save", SAVES)
def test_a_restore_brings_back_what_rotation_took_and_deletes_nothing(tmp_path, monkeypatch, save, links):
    def refuse(*_):
        raise PermissionError

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    vault = Vault(tmp_path, "run")
    _, record, _ = (keep(vault, save, step) for step in (10, 20, 30))
    first, second, third = (each.folder for each in finished_saves(tmp_path))
    before = {folder: contents(folder) for folder in (first, second, third)}
    assert {(second / name).stat().st_nlink for name in before[second]} == {2 if links else 1}
    shutil.rmtree(second)

    aside = vault.restore(record)
    assert usable(tmp_path) == [10, 20]
    assert [contents(folder) for folder in (first, second, aside / third.name)] == list(before.values())
    assert vault.restore(record) is None
    vault.release({each.record.id: Verdict(health="tainted", keep=False) for each in vault.ledger.entries()})
    assert not list(tmp_path.glob("_steadyrun/kept-*"))
    assert [contents(folder) for folder in (first, second, aside / third.name)] == list(before.values())


def test_a_slow_rank_s_file_is_added_later(tmp_path):
    vault = Vault(tmp_path, "run")
    record = keep(vault, save_hf, 10)
    (saved,) = finished_saves(tmp_path)
    write(saved.folder, {"rng_state_1.pth": "late"})
    vault.top_up(saved, record)
    shutil.rmtree(saved.folder)
    assert vault.intact(record)
    vault.restore(record)
    assert (saved.folder / "rng_state_1.pth").read_text() == "late"


def test_a_full_disk_costs_our_copies_and_the_last_healthy_one_last(tmp_path, monkeypatch):
    vault = Vault(tmp_path, "run")
    records = [keep(vault, save_hf, step) for step in (10, 20, 30, 40)]
    vault.release(
        {each.id: Verdict(health="healthy" if each.step < 30 else "probation", keep=True) for each in records}
    )
    for step in (10, 20, 30):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    # The newest shares its files with the trainer's, so letting go of it would free nothing.
    assert vault.make_room() == [records[index].id for index in (0, 2, 1)]


def schedule_of(kind):
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))], "lr": rate} for rate in (0.1, 0.004)]
    optimizer = torch.optim.SGD(groups)
    if kind == "lambda":
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_each_lower_rate_applies_once_and_leaves_the_original(tmp_path):
    vault, folder = Vault(tmp_path, "run"), save_verl(tmp_path, 10)
    files = sorted(folder.glob("actor/extra_state*"))
    for file in files:
        torch.save({"lr_scheduler": schedule_of("lambda").state_dict(), "rng": torch.arange(5)}, file)
    original = contents(folder)
    record = vault.protect(finished_saves(tmp_path)[0], "attempt", "periodic")
    assert vault.can_scale(record)
    for _ in range(2):
        vault.ledger.go_back(record.id, Remedies(scale_lr=0.5))
        vault.restore(record)
    vault.restore(record)

    for file in files:
        state, schedule = torch.load(file), schedule_of("lambda")
        schedule.load_state_dict(state["lr_scheduler"])
        schedule.step()
        assert schedule.get_last_lr() == [0.1 / 8, 0.004 / 8]
        assert state["rng"].tolist() == [0, 1, 2, 3, 4]
    assert vault.intact(record)
    assert original in [contents(each) for each in tmp_path.glob("_steadyrun/abandoned/*/*")]


def test_a_schedule_that_would_ignore_the_change_is_not_offered(tmp_path):
    torch.save(schedule_of("cosine").state_dict(), tmp_path / "scheduler.pt")
    assert not schedules.can_scale(tmp_path / "scheduler.pt")
    whole = (tmp_path / "scheduler.pt").read_bytes()
    for size in range(0, len(whole), 37):
        (tmp_path / "cut.pt").write_bytes(whole[:size])
        assert not schedules.can_scale(tmp_path / "cut.pt")
