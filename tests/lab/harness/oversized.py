"""A real JAX job whose trace passes 2 GiB."""

from harness.lab import Process, wait_for

# In any window it makes so many events of 16 MiB a step, until that has 2.1 GiB, and then prints "full".
# Given a port too, it starts a profiler server there.
FLOOD = """
import sys, time, jax
jax.devices()
if sys.argv[2:]:
    jax.profiler.start_server(int(sys.argv[2]))
name, made = "x" * (16 << 20), 0
while True:
    is_open = jax.profiler.TraceAnnotation.is_enabled()
    made *= is_open
    for _ in range(int(sys.argv[1]) if is_open and made < 135 else 0):
        with jax.profiler.TraceAnnotation(f"{made} {name}"):
            made += 1
    print("full step" if made >= 135 else "step", flush=True)
    time.sleep(0.1)
"""


def assert_steps_on(job: Process) -> None:
    then = job.stdout.count("step")
    wait_for(lambda: not job.alive or job.stdout.count("step") > then + 1, "more steps")
    assert job.alive, job.stderr
