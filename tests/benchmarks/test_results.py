import pytest

from benchmarks.results import Result, Target, table
from benchmarks.timing import interleave
from benchmarks.trackers.worker import check


def test_the_verdict_is_computed_from_the_figures():
    tenth = Target("≤", 0.1, of="Peer")
    results = [
        Result("Quick", 9e-6, "s", {"Peer": 1e-4}, tenth),
        Result("Slow", 0.011, "s", {"Peer": 0.1}, tenth),
        Result("Alone", 1.5, "s", {}, tenth),
        Result("At the bound", 0.5, "%", target=Target("<", 0.5)),
        Result("Reported", 123_456, ""),
    ]
    assert [each.holds for each in results] == [True, False, None, False, None]
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in table(results).splitlines()[2:]]
    assert [(row[0], row[-1]) for row in rows] == [
        ("9 µs", "yes (0.09)"),
        ("11 ms", "**no** (0.11)"),
        ("1.5 s", "not measured"),
        ("0.5%", "**no**"),
        ("123,000", ""),
    ]


def test_each_rival_goes_first_in_turn():
    order = []
    interleave({name: lambda name=name: order.append(name) for name in "abc"}, 3)
    assert "".join(order) == "abcbcacab"


class Store:
    def __init__(self, *points):
        self.read = lambda: points


def test_a_tracker_that_loses_doubles_or_rounds_a_point_is_found_out():
    data, first, second = [{"x": 0.1}, {"x": 0.2}], ("x", 1, 0.1), ("x", 2, 0.2)
    assert check(Store(second, first), data)
    assert not check(Store(first, ("x", 2, 0.2 + 1e-9)), data)
    for wrong in ([first], [first, first], [first, second, second], [first, ("x", 2, 0.3)]):
        with pytest.raises(RuntimeError):
            check(Store(*wrong), data)
