"""Two hosts in network namespaces, one of which is lost at a bad moment."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import assert_same_weights, wait_for

import luthier
from luthier.storage import PARTIAL

PROGRAM = """
import os, sys, time
from pathlib import Path
from luthier.cli.main import main
from luthier.training.language_learner import Accumulator
from luthier.training.learner import Learner

def halting(owner, name, calls):
    real, seen = getattr(owner, name), []
    def halts(*arguments):
        seen.append(1)
        if len(seen) == calls:
            Path("halted").touch()
            time.sleep(600)
        return real(*arguments)
    setattr(owner, name, halts)

if os.environ["RANK"] == "1":
    if os.environ["HALT"] == "step":
        halting(Accumulator, "run_packs", 5)
    if os.environ["HALT"] == "save":
        halting(Learner, "_write_optimizer", 2)
sys.exit(main(sys.argv[1:]))
"""
"""The command, with a second rank that waits to be lost: in its fifth step, or in its second save."""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Hosts:
    def __init__(self):
        self.names, self.agents, self.port = [f"luthier-{os.getpid()}-{n}" for n in range(2)], [], 29500

    def connect(self):
        for name in self.names:
            ip("netns", "add", name)
        ip("-n", self.names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", self.names[1])
        for number, name in enumerate(self.names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            ip("-n", name, "link", "set", "lo", "up")
        self.set_link("up")

    def set_link(self, state):
        for name in self.names:
            ip("-n", name, "link", "set", "wire", state)

    def start(self, command, halt=""):
        Path("halted").unlink(missing_ok=True)
        self.port += 1
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.77.0.1"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "HALT": halt, "LUTHIER_SILENT_SECONDS": "10"}
        self.agents = []
        for rank, name in enumerate(self.names):
            own = [*torchrun, f"--master-port={self.port}", f"--node-rank={rank}", "program.py", *map(str, command)]
            with Path(f"host{rank}.txt").open("w") as log:
                self.agents.append(
                    subprocess.Popen(["ip", "netns", "exec", name, *own], env=environment, stdout=log, stderr=log)
                )
        if halt:
            wait_for(lambda: Path("halted").exists() or self.agents[0].poll() is not None)
            assert Path("halted").exists(), Path("host0.txt").read_text()

    def kill(self, rank):
        if self.agents[rank].poll() is None:
            agent = psutil.Process(self.agents[rank].pid)
            for process in (*agent.children(recursive=True), agent):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.agents[rank].wait()

    def remove(self):
        for rank in range(len(self.agents)):
            self.kill(rank)
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.fixture
def hosts():
    hosts = Hosts()
    try:
        if not shutil.which("ip"):
            pytest.skip("needs iproute2")
        try:
            hosts.connect()
        except subprocess.CalledProcessError:
            pytest.skip("needs the right to make network namespaces")
        Path("program.py").write_text(PROGRAM)
        yield hosts
    finally:
        hosts.remove()


def test_a_job_that_loses_a_host_three_times_ends_at_the_weights_of_an_unbroken_one(hosts, tiny, data):
    command = ["train", data, "--model", tiny(), "--method=full", "--shard", "--steps=15", "--batch-size=4"]
    command += ["--eval-rows=0", "--save-every=3", "--resume", "--out"]
    run = luthier.Run("run")

    def saved_steps():
        return [event["step"] for event in run.events("checkpoint")]

    for halt, saved in (("step", [3]), ("save", [3, 6])):
        hosts.start([*command, "run"], halt)
        hosts.kill(1)
        assert hosts.agents[0].wait(60) != 0
        assert "Another rank has ended" in Path("host0.txt").read_text()
        assert saved_steps() == saved

    hosts.start([*command, "run"], "step")
    hosts.set_link("down")
    assert hosts.agents[0].wait(60) != 0
    assert "Rank 1 has been silent for 10 seconds" in Path("host0.txt").read_text()
    wait_for(lambda: "Rank 0 has been silent for 10 seconds" in Path("host1.txt").read_text())
    hosts.kill(1)
    hosts.set_link("up")

    for out in ("run", "unbroken"):
        hosts.start([*command, out])
        assert [agent.wait(120) for agent in hosts.agents] == [0, 0], Path("host0.txt").read_text()
    assert saved_steps() == [3, 6, 9, 12, 15]
    assert not list(run.path.rglob(f"{PARTIAL}*"))
    assert_same_weights(run.output, Path("unbroken/output"))
