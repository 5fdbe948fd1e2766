"""The time to the stacks of all ranks of a hung PyTorch job: sliceprof, and `torch.distributed.debug`.

Both watch the same job, and take turns. The peer listens on every interface, so all has its own network.
"""

import statistics
import time
from collections.abc import Iterator

import peers
from harness import Coordinator, Lab, free_port, need
from harness.namespaces import Namespace
from harness.run import run
from harness.tools import need_root
from measure import Row, timed

RANKS, CULPRIT, ROUNDS = 8, 5, 7
# A job that stepped a moment ago is not taken for hung.
HUNG_SECONDS = 5
PACKAGES = ["aiohttp==3.14.5", "tabulate==0.10.0"]
JOB = f"""
import sys, time, torch, torch.distributed as dist, torch.distributed.debug
def read_shard():
    time.sleep(3600)
def average_gradients():
    dist.all_reduce(torch.ones(8))
dist.init_process_group("gloo")
dist.debug.start_debug_server(port=int(sys.argv[1]))
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(8))])
for step in range(21):
    if step == 20:
        print("hanging", flush=True)
        if dist.get_rank() == {CULPRIT}:
            read_shard()
    average_gradients()
    optimizer.step()
    time.sleep(0.05)
"""


def shows_every_rank(page: str) -> bool:
    stacks = page.split("<h2>Rank ")[1:]
    wanted = ["read_shard" if rank == CULPRIT else "average_gradients" for rank in range(RANKS)]
    return len(stacks) == RANKS and all(frame in stack for frame, stack in zip(wanted, stacks, strict=True))


def beside_the_debug_server(parent: Lab) -> Iterator[Row]:
    need_root("network namespaces")
    python = peers.environment("torch-debug", PACKAGES, with_torch=True) / "python"
    with Namespace(parent, "stacks") as lab:
        # The stall is left to the request, whose time is what is measured.
        coordinator, port = Coordinator(lab, "--stall-after", "1h"), free_port()
        (script := lab.folder / "job.py").write_text(JOB)
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(RANKS)}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        ranks = [
            run(lab, python, script, port, coordinator=coordinator, env=env | {"RANK": str(rank)})
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.wait_to_say("hanging")
        coordinator.wait_for_agents(RANKS)
        time.sleep(HUNG_SECONDS)
        ours, theirs = [], []
        for _ in range(ROUNDS):
            ours.append(
                timed(coordinator.start("capture", "--job", "train", "--backend", "stacks", "--json"))
            )
            theirs.append(timed(lab.spawn("curl", need("curl"), "-sSf", f"http://127.0.0.1:{port}/stacks")))
    right = sum(
        one.outcome.outcomes == ["captured"] * RANKS
        and f"(rank {CULPRIT}) is in read_shard" in one.outcome.json["finding"]
        for one in ours
    )
    whole = sum(shows_every_rank(one.outcome.stdout) for one in theirs)
    our_ms, their_ms = (statistics.median(one.seconds for one in runs) * 1000 for runs in (ours, theirs))
    yield Row(
        f"The stacks of {RANKS} hung PyTorch ranks",
        "twice as fast as `torch.distributed.debug`",
        f"{our_ms:.0f} ms; all stored and the culprit named in {right} of {ROUNDS}",
        f"its page, which names nobody: {their_ms:.0f} ms; all shown in {whole} of {ROUNDS}",
        2 * our_ms <= their_ms and right == whole == ROUNDS,
    )
