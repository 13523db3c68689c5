"""Output, signals and the exit code pass through. No collector runs unless a test asks for one."""

import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.supervisor.running import ROOT, RUN, gone, supervised, until
from tests.support import wait_for

pytestmark = pytest.mark.timeout(60)

TICKING = """
import itertools, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: print("warned"))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
for step in itertools.count(1):
    print({"step": step, "grad_norm": 0.2})
    time.sleep(0.02)
"""


def python(code):
    return ["--", sys.executable, "-c", code]


def test_bytes_input_and_exit_code_are_untouched():
    code = """
import os, sys
os.write(1, bytes(range(256)) + sys.stdin.buffer.read() + sys.argv[1].encode())
print("x" * 5_000_000, '{"step": -1, "loss": 1}', "no newline", sep="\\n", end="")
os.write(2, b"<\\xff\\r\\x1b[A>")
sys.exit(42)
"""
    command = [*python(code), "--name a 'b' $c"]
    alone = subprocess.run(command[1:], input=b"typed", capture_output=True)
    watched = subprocess.run([*RUN, *command], input=b"typed", capture_output=True, cwd=ROOT)
    assert (watched.returncode, watched.stdout) == (42, alone.stdout)
    assert alone.stderr in watched.stderr
    assert b"no training step was recognised" in watched.stderr


def test_signals_reach_the_trainer_even_while_it_is_paused(tmp_path, collector):
    with supervised(tmp_path, *python(TICKING)) as job:
        until(collector, job.run_id, lambda run: run["step"] > 2)
        job.process.send_signal(signal.SIGUSR1)
        wait_for(lambda: "warned" in job.out, 10)
        (child,) = psutil.Process(job.process.pid).children()
        for action, state in [("pause", "paused"), ("resume", "running"), ("pause", "paused")]:
            collector.post(job.run_id, action).raise_for_status()
            until(collector, job.run_id, lambda run, state=state: run["state"] == state)
            wait_for(lambda state=state: (child.status() == psutil.STATUS_STOPPED) == (state == "paused"), 10)
        job.process.terminate()
        assert job.wait() == 7
    assert collector.get(job.run_id)["state"] == "stopped"


def test_death_by_a_signal_is_passed_back_and_a_daemon_lives_on(tmp_path):
    with supervised(
        tmp_path, "sh", "-c", "exec 3<&0; (read word <&3; echo $word) & kill -KILL $$", stdin=subprocess.PIPE
    ) as job:
        assert job.wait(20) == -signal.SIGKILL
        job.process.communicate(b"alive\n")
        wait_for(lambda: job.out == "alive\n", 10)


def test_a_terminal_stays_a_terminal_and_ctrl_c_arrives_once():
    code = """
import signal, sys, time
presses = []
signal.signal(signal.SIGINT, lambda *_: presses.append(1))
print("terminal", sys.stdout.isatty() and sys.stderr.isatty())
while not presses:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(presses))
"""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(["setsid", "--ctty", *RUN, *python(code)], cwd=ROOT, **streams) as process:
        seen = b""
        while b"terminal True\r\n" not in seen:
            assert select.select([ours], [], [], 20)[0], seen
            seen += os.read(ours, 4096)
        os.write(ours, b"\x03")
        assert process.wait(20) == 11
    os.close(ours)
    os.close(theirs)


def test_the_trainer_outlives_our_closed_output(tmp_path):
    code = f"print('x' * 10_000_000); open({str(tmp_path / 'done')!r}, 'w')"
    with supervised(tmp_path, *python(code), stdout=subprocess.PIPE) as job:
        job.process.stdout.close()
        assert job.wait() == 0
    assert (tmp_path / "done").exists()


def test_stop_ends_the_whole_family(tmp_path, collector):
    with supervised(tmp_path, "sh", "-c", '"$0" -c "$1"; echo went on', sys.executable, TICKING) as job:
        until(collector, job.run_id, lambda run: run["step"] > 2)
        family = psutil.Process(job.process.pid).children(recursive=True)
        collector.post(job.run_id, "stop").raise_for_status()
        assert job.wait() == 0
    assert len(family) == 2
    assert all(map(gone, family))
    assert "went on" not in job.out
    assert collector.get(job.run_id)["state"] == "stopped"


@pytest.mark.parametrize("victim", ["launcher", "supervisor"])
def test_nothing_stays_frozen_when_a_paused_job_is_killed(tmp_path, collector, victim):
    with supervised(tmp_path, "sh", "-c", '"$0" -c "$1"; true', sys.executable, TICKING) as job:
        until(collector, job.run_id, lambda run: run["step"] > 2)
        launcher, trainer = psutil.Process(job.process.pid).children(recursive=True)
        try:
            collector.post(job.run_id, "pause").raise_for_status()
            until(collector, job.run_id, lambda run: run["state"] == "paused")
            wait_for(lambda: trainer.status() == psutil.STATUS_STOPPED, 10)
            (launcher if victim == "launcher" else job.process).kill()
            assert job.wait() == -signal.SIGKILL
            # It can act on this only once it is thawed.
            with suppress(psutil.NoSuchProcess):
                trainer.terminate()
            wait_for(lambda: gone(trainer), 10)
        finally:
            for each in (launcher, trainer):
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def test_a_missing_command_exits_as_a_shell_would(tmp_path):
    with supervised(tmp_path, "no-such-trainer") as job:
        assert job.wait() == 127
    assert "command not found" in job.err
