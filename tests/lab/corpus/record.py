"""Records sessions of the corpus, each a logdir with a truth.json, to work on the analysis with.

A name is SHAPE, for a healthy run, or SHAPE-FAULT. Without names: every shape healthy and with a slow host,
and every other fault on up to three shapes.
"""

import argparse
import tempfile
from pathlib import Path

from harness import Lab

from corpus import scenarios
from corpus.job import CorpusJob
from corpus.link import own_network
from corpus.shapes import SHAPES


def slow_host_fault(shape: str) -> str:
    """Alternates through the corpus. Input, where that is what the shape is about."""
    about_input = SHAPES[shape].serial_input or shape in ("barrier", "sync_devices")
    return "slow_input" if about_input or list(SHAPES).index(shape) % 2 else "slow_device"


def default_names() -> list[str]:
    names = [name for shape in SHAPES for name in (shape, f"{shape}-{slow_host_fault(shape)}")]
    for n, fault in enumerate(
        fault for fault in scenarios.KINDS if fault not in ("slow_device", "slow_input")
    ):
        shapes = scenarios.shapes_for(fault)
        names += [f"{shape}-{fault}" for shape in dict.fromkeys([shapes[0], *shapes[n % 5 + 1 :: 6][:2]])]
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--share", type=float, default=0.3, help="of the time that a fault costs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, own_network(Lab(Path(scratch)), "corpus") as lab:
        job = CorpusJob(lab)
        for name in args.names or default_names():
            shape, _, fault = name.partition("-")
            scenario = job.scenario(shape, fault, args.share) if fault else scenarios.healthy(shape)
            print(name, job.record(scenario, args.folder.resolve() / name)[1], flush=True)


if __name__ == "__main__":
    main()
