"""docs/slurm.md on Debian's Slurm, with two nodes that share a home."""

import sys

from harness import free_port, wait_for
from harness.own import said
from harness.run import LOOP, wait_for_agents_to_end
from harness.slurm import Slurm

# Its ranks come from Slurm, and it knows nothing of sliceprof.
TRAIN = """
import os, runpy, sys
# An agent stays for what its job leaves behind, and so is still there when Slurm comes to end it.
os.system("timeout --foreground 240 sh -c 'until [ -e {killed} ]; do sleep 0.2; done' >/dev/null 2>&1 &")
sys.argv += ["--rank", os.environ["SLURM_PROCID"], "--size", os.environ["SLURM_NTASKS"]]
runpy.run_path({loop!r}, run_name="__main__")
"""


def test_a_step_is_named_by_its_job_captured_from_outside_and_on_record_before_slurm_ends_it(lab, sliceprof):
    slurm, script = Slurm(lab), lab.folder / "train.py"
    script.write_text(TRAIN.format(loop=str(LOOP), killed=slurm.folder / "killed"))

    def train(*args):
        run = [lab.binaries / "sliceprof", "run", "--port", free_port(2), "--"]
        return slurm.srun("-N2", *run, sys.executable, script, "--peers", f"127.0.0.1:{free_port()}", *args)

    first = train("--steps", 30)
    assert first.wait(240) == 0
    assert (slurm.folder / "killed").exists()
    (summary,) = said(first)
    assert summary.startswith("job 1 ended after 30 steps")
    wait_for_agents_to_end(lab)
    status = sliceprof("status", "--json").json
    assert (status["job"], status["phase"]) == ("1", "finished")

    second = train()
    wait_for(lambda: second.stdout.count("ready") == 2, "both ranks", 240)
    # A login node sees the home folder, but none of the agents' sockets.
    doors = list(lab.folder.glob("state-home/sliceprof/sliceprof-run-*/commands.sock"))
    for door in doors:
        door.unlink()
    capture = sliceprof("capture", "--job", 2, "--duration", "300ms", "--wait-for-job", "1m", "--json")
    assert doors and capture.outcomes == ["captured"] * 2, capture

    slurm.ask("scancel", 2)
    second.wait()
    wait_for_agents_to_end(lab)
    assert sliceprof("show", capture.json["id"], "--json").json["job"] == "2"
    assert sliceprof("status", "--json").json["state"] == "gone"
