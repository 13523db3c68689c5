"""A wall clock that is wrong. The monotonic one stays right, as it does on a real machine."""

import time

_true_ns = time.time_ns


def skew(seconds):
    time.time_ns = lambda: _true_ns() + int(seconds * 1e9)
    time.time = lambda: time.time_ns() / 1e9
