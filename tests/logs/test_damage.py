"""A damaged or outlandish log gives a report that says what is missing, or an error. It is never misread."""

import gzip
import random
import re
import tracemalloc

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from monitor.logs import analysis, page, terminal, text
from monitor.logs.entries import LogError
from monitor.logs.upload import import_log
from monitor.rules import RuleSet
from tests.logs.samples import FORMATS, as_bytes, jsonl, lineage, load, run, table, write
from trainer_agent.delivery.client import Client

SPLINTERS = [b"nan", b"-inf", b"1e308", b"-1e308", b"5e-324", b"9" * 400, b"-1", b"null", b"[]", b"{}", b"step"]
SPLINTERS += [bytes([byte]) for byte in b"\n\r\0\xff{}[]()'\",:;|0"]


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 5)):
        at, other = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        piece = rng.choice([b"", rng.choice(SPLINTERS), rng.choice(SPLINTERS), content[other : other + 200]])
        content[at : at + rng.choice([0, 1, 6, len(piece)])] = piece
    return bytes(content)


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_file_gives_a_report_or_a_log_error(tmp_path, name, rounds=60):
    rng, content, reports = random.Random(name), as_bytes(FORMATS[name][0](run(last=6))), 0
    for _ in range(rounds):
        try:
            report = analysis.analyze(str(write(tmp_path, name, mutated(content, rng))), RuleSet())
        except LogError:
            continue
        reports += 1
        if reports % 5 == 1:
            terminal.show(report)
            assert "nan," not in page.section(report).partition("<h2>What the rules")[0].partition("<svg")[2]
    assert reports


EXTREMES = ["NaN", "Infinity", "-Infinity", "1.7e308", "-1.7e308", "5e-324", "0", "-0.0", "1e999", "9" * 400, "7"]
STEPS = ["0", "1", "17", "40", str(2**53), str(2**53 - 1)]


def outlandish(content, rng):
    """Well formed, but with extreme numbers and steps, and with lines that repeat or come out of order."""
    share, level = rng.choice([0.01, 0.2, 1]), rng.choice([EXTREMES, rng.sample(EXTREMES, 2)])
    content = re.sub(r"\d+\.\d+", lambda found: rng.choice(level) if rng.random() < share else found[0], content)
    content = re.sub(r"(?<![\w.-])[1-4]\d(?![\w.])", lambda n: rng.choice(STEPS + [n[0]] * 80), content)
    lines = content.splitlines(keepends=True)
    for _ in range(rng.randrange(3)):
        at, other = rng.randrange(len(lines)), rng.randrange(len(lines))
        lines[at:at] = lines[other : other + rng.choice([1, 20])]
    return "".join(lines)


@pytest.mark.parametrize("rounds", [1, pytest.param(6, marks=pytest.mark.chaos)])
def test_an_outlandish_log_that_can_be_analysed_can_be_shown_and_imported(collector, tmp_path, rounds):
    rng, imported = random.Random(rounds), 0
    for name in [name for name in FORMATS if "tfevents" not in name]:
        for number in range(rounds):
            path = write(tmp_path, f"{number}-{name}", outlandish(FORMATS[name][0](run(breaks_at=40)), rng))
            try:
                report = analysis.analyze(str(path), RuleSet())
            except LogError:
                continue
            terminal.show(report)
            assert "nan," not in page.section(report).partition("<h2>What the rules")[0].partition("<svg")[2]
            run_id = import_log(path, Client(), RuleSet(), name).run_id
            assert collector.get(run_id)["state"] == "finished"
            imported += 1
    assert imported > 10 * rounds


def test_no_changed_byte_of_an_event_file_is_misread_or_costs_more_than_its_record(tmp_path):
    with (tmp_path / "events").open("wb") as file:
        for step in range(1, 6):
            summary = Summary(value=[Summary.Value(tag="loss", simple_value=step / 4)])
            RecordWriter(file).write(Event(wall_time=1e9, step=step, summary=summary).SerializeToString())
    content, log = (tmp_path / "events").read_bytes(), load(tmp_path / "events")
    whole, size = lineage(log), len(content) // 5
    assert whole == {step: {"loss": (step / 4,)} for step in range(1, 6)} and not log.reading.notes
    for at in range(size, len(content)):
        log = load(write(tmp_path, "events", content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :]))
        assert lineage(log) == {step: values for step, values in whole.items() if step != at // size + 1}
        assert f"the first at byte {at // size * size}." in log.reading.notes["damaged"]


def test_a_quote_that_swallows_the_rest_of_a_table_is_pointed_out(tmp_path):
    rows = [row | {"note": '"oops' if row["step"] == 9 else "fine"} for row in run()]
    log = load(write(tmp_path, "a.csv", table(rows, "step,reward,note", "{step},{reward},{note}")))
    assert list(lineage(log)) == list(range(1, 10))
    assert "A quote on line 10 is never closed" in log.reading.notes["cut"]
    assert list(lineage(load(write(tmp_path, "a.csv", '"step","loss"\n"1","2.5"\n"2","2.')))) == [1]


@pytest.mark.parametrize("start", [b"", b'{"loss": "'])
def test_a_gzipped_file_that_expands_hugely_is_refused_early(tmp_path, start):
    path = write(tmp_path, "a.gz", gzip.compress(start + b"0" * (16 << 20)) + gzip.compress(b"0" * (16 << 20)) * 1000)
    tracemalloc.start()
    try:
        with pytest.raises(LogError, match="expands more than 500 times"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


def test_a_gzipped_flood_of_one_warning_is_still_a_log(tmp_path):
    flood = "UserWarning: the attention mask is not set and cannot be inferred from the input\n" * 100_000
    assert len(lineage(load(write(tmp_path, "a.log.gz", gzip.compress((flood + jsonl(run())).encode()))))) == 60


@pytest.mark.parametrize(
    ("name", "start", "more"), [("a", '{"a": [', "1, "), ("a", "[\n", " 1,\n"), ("a.json", "[\n", "1,\n")]
)
def test_a_json_value_that_never_ends_is_refused_at_the_limit(tmp_path, monkeypatch, name, start, more):
    monkeypatch.setattr(text, "MAX_LINE", 1 << 10)
    monkeypatch.setattr(text, "MAX_DOCUMENT", 1 << 20)
    with pytest.raises(LogError, match="a JSON value of over 1 MiB; write it as JSON Lines"):
        load(write(tmp_path, name, start + more * 400_000))
