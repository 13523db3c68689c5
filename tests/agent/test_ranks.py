from tests.agent.launching import run_two_ranks


def test_two_ranks_act_together(collector, tmp_path):
    seen = run_two_ranks("two_ranks.py", tmp_path, timeout=150)

    for kind in ("ddp", "fsdp2", "fsdp1"):
        for ran in (each[kind] for each in seen):
            assert [step for step, *_ in ran] == [*range(1, 11), *range(4, 13)], kind
            assert ran[10:17] == ran[3:10], kind
        assert seen[0][kind][-1][2] != seen[1][kind][-1][2], "the ranks' buffers must differ to prove anything"
        assert collector.series(kind, "mismatch/abs_mean")["values"] == [1 / 512, 1 / 128] * 6
        assert collector.series(kind, "grad_norm")["steps"] == list(range(1, 13))
        assert set(collector.series(kind, "rank")["values"]) == {0}

    for pauses, error in (each["failing"] for each in seen):
        assert pauses == [[7, True], [7, False]]
        assert "OSError on rank 1: unreadable" in error
    assert [each["finite"] for each in collector.get("poisoned", "checkpoints")] == [True, False]
