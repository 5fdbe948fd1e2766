"""Debian's Slurm on loopback: munged, slurmctld and two slurmd, with everything in the lab's folder."""

import os
import signal
import socket
from pathlib import Path

from harness.lab import Arg, Lab, Process, free_port, wait_for
from harness.product import Outcome
from harness.run import end_agents
from harness.tools import need, need_root

NODES = ["node0", "node1"]
CONFIGURATION = """
ClusterName=lab
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SlurmdParameters=config_overrides
TaskEpilog={folder}/end-step
PartitionName=lab Nodes=ALL Default=YES State=UP
"""
# A real cluster's control group takes the agent along as soon as the task ends. This tracker misses it.
END_STEP = """#!/bin/sh
for agent in $(pgrep -x sliceprof -u root); do
  [ "$(readlink /proc/$agent/cwd)" = {cwd} ] &&
    grep -qzx "SLURM_PROCID=$SLURM_PROCID" /proc/$agent/environ && kill -KILL $agent && touch {folder}/killed
done 2>/dev/null
exit 0
"""


class Slurm:
    def __init__(self, lab: Lab) -> None:
        need_root("Slurm's daemons")
        self.lab, self.folder = lab, lab.folder / "slurm"
        for name in ["state", *NODES]:
            (self.folder / name).mkdir(parents=True)
        (key := self.folder / "key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        (self.folder / "end-step").write_text(
            END_STEP.format(cwd=lab.folder / "processes", folder=self.folder)
        )
        (self.folder / "end-step").chmod(0o700)
        text = CONFIGURATION.format(
            host=socket.gethostname().partition(".")[0], port=free_port(), folder=self.folder
        )
        for node in NODES:
            text += f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} CPUs=1\n"
        (self.folder / "slurm.conf").write_text(text)
        lab.env["SLURM_CONF"] = str(self.folder / "slurm.conf")
        lab.cleanups += [end_agents, self._end_steps]

        files = [f"--{kind}-file={self.folder}/{kind}" for kind in ("key", "pid", "seed")]
        lab.spawn(
            "munged", need("munged"), "--foreground", "--force", f"--socket={self.folder}/munge", *files
        )
        wait_for((self.folder / "munge").exists, "munged")
        lab.spawn("slurmctld", need("slurmctld"), "-D")
        for node in NODES:
            lab.spawn("slurmd", need("slurmd"), "-D", "-N", node)
        wait_for(
            lambda: self.ask("sinfo", "-hNo", "%T").split() == ["idle"] * len(NODES), "the nodes", 120, 0.3
        )

    def ask(self, program: str, *args: Arg) -> str:
        return Outcome(self.lab.spawn(program, need(program), *args)).stdout

    def srun(self, *args: Arg) -> Process:
        return self.lab.spawn("srun", need("srun"), *args)

    def _end_steps(self, _: Lab) -> None:
        """A step outlives its daemon, and has a socket in that one's folder."""
        for path in self.folder.glob("node?/node?_*"):
            with socket.socket(socket.AF_UNIX) as step:
                if Path(path).is_socket() and step.connect_ex(str(path)) == 0:
                    os.kill(step.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED), signal.SIGTERM)
