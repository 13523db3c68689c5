"""Going back in the loaders that people use."""

import multiprocessing

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, DistributedSampler

from trainer_agent.recovery import rng
from trainer_agent.recovery.data import DataCursor

ROWS = list(range(12))
LOADERS = {
    "generator": lambda: DataLoader(ROWS, 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "distributed": lambda: DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 1, 0)),
    "persistent": lambda: DataLoader(ROWS, 4, shuffle=True, num_workers=1, persistent_workers=True),
    "accelerate": lambda: prepare_data_loader(
        DataLoader(ROWS, 4, shuffle=True), num_processes=1, process_index=0, use_seedable_sampler=True
    ),
}


def begin(kind):
    # Otherwise every data loader worker imports it again.
    multiprocessing.set_forkserver_preload(["torch"])
    torch.manual_seed(0)
    loader, cursor = LOADERS[kind](), DataCursor()
    cursor.meet(loader)
    return loader, cursor


@pytest.mark.parametrize("kind", LOADERS)
def test_a_rollback_or_a_restart_reads_the_batches_of_a_plain_loop(kind):
    loader, expected = begin(kind)[0], []
    for epoch in range(3):
        if kind == "distributed":
            loader.sampler.set_epoch(epoch)
        expected += [batch.tolist() for batch in loader]

    loader, cursor = begin(kind)
    saved = []
    for batch in expected:
        saved.append((cursor.state_dict(), rng.capture()))
        assert cursor.next(loader, 3).tolist() == batch
    for step, restart in [(4, False), (3, False), (1, False), (0, False), (5, True), (0, False)]:
        if restart:
            loader, cursor = begin(kind)
        cursor.load_state_dict(saved[step][0])
        rng.restore(saved[step][1])
        assert [cursor.next(loader, 3).tolist() for _ in expected[step:]] == expected[step:], (step, restart)


def test_a_skip_from_the_start_leaves_out_the_abandoned_batches_despite_a_reseed():
    torch.manual_seed(0)
    loader, cursor = DataLoader(ROWS, 2, shuffle=True), DataCursor()
    cursor.meet(loader)
    start, randomness = cursor.state_dict(), rng.capture()
    first = [cursor.next(loader, 1).tolist() for _ in range(6)]
    cursor.load_state_dict(start)
    rng.restore(randomness)
    cursor.skip(2)
    rng.reseed(7)
    assert [cursor.next(loader, 1).tolist() for _ in range(4)] == first[2:]
