"""Two ranks on two hosts, which are network namespaces. Each hostname resolves to loopback, as on Debian."""

import os
import subprocess
import sys

import pytest

from tests.deploy.support import ROOT

pytestmark = [pytest.mark.services, pytest.mark.timeout(120)]

ADDRESSES = ("192.0.2.1", "192.0.2.2")
SCRIPT = """
import os, socket, sys
import torch.distributed as dist
from trainer_agent.ranks import Ranks

socket.sethostname("localhost")
# Like NCCL, the job's own process group has an interface that gloo does not know of.
os.environ["GLOO_SOCKET_IFNAME"] = "cluster"
dist.init_process_group("gloo", "tcp://" + sys.argv[2], rank=int(sys.argv[1]), world_size=2)
del os.environ["GLOO_SOCKET_IFNAME"]
for _ in range(2):
    ranks = Ranks()
    print(ranks.together(lambda: ranks.rank), "GLOO_SOCKET_IFNAME" in os.environ)
dist.destroy_process_group()
"""


def run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture
def hosts():
    if os.geteuid():
        pytest.skip("creating network namespaces requires root")
    names = [f"steadyrun-{os.getpid()}-{index}" for index in range(2)]
    try:
        for name in names:
            run_ip("netns", "add", name)
        run_ip("-n", names[0], "link", "add", "cluster", "type", "veth", "peer", "name", "cluster", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            run_ip("-n", name, "address", "add", f"{address}/24", "dev", "cluster")
            for interface in ("lo", "cluster"):
                run_ip("-n", name, "link", "set", interface, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_the_agents_process_group_connects_across_hosts(hosts):
    # The store's own host resolves the master's name to loopback too.
    store_addresses = ("127.0.0.1:29500", f"{ADDRESSES[0]}:29500")
    processes = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, "unshare", "--uts", sys.executable, "-c", SCRIPT, str(rank), store_address],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, (host, store_address) in enumerate(zip(hosts, store_addresses, strict=True))
    ]
    try:
        for process in processes:
            assert process.communicate(timeout=90)[0].count("[0, 1] False") == 2
    finally:
        for process in processes:
            process.kill()
