"""How long the kernel keeps this process from running: by its cgroup's quota, or behind other threads."""

import contextlib
import os
import threading

MAX_THREADS = 16


class Meter:
    def __init__(self, proc: str = "/proc/self") -> None:
        self._proc, self._cgroups = proc, cpu_cgroups(proc)
        self._throttled, self._scheduled = self._read_throttled(), self._read_scheduled()

    def advance(self) -> dict[str, int]:
        """What was added since the last call. A figure that this kernel does not give is left out."""
        throttled, scheduled = self._read_throttled(), self._read_scheduled()
        stats = {}
        if added := [ns - self._throttled[path] for path, ns in throttled.items() if path in self._throttled]:
            stats["throttled_ns"] = max(*added, 0)
        # The thread that waited longest: waits of several overlap, and would add up to more than the time.
        waits = [
            (waited - before[0], ran - before[1])
            for thread, (waited, ran) in scheduled.items()
            if (before := self._scheduled.get(thread))
        ]
        if waits:
            stats["run_queue_ns"], stats["running_ns"] = max(waits)
        self._throttled, self._scheduled = throttled, scheduled
        return stats

    def _read_throttled(self) -> dict[str, int]:
        throttled = {}
        for folder in self._cgroups:
            words = _read(f"{folder}/cpu.stat").split()
            stat = dict(zip(words[::2], words[1::2], strict=False))
            with contextlib.suppress(KeyError, ValueError):
                is_v1 = "throttled_time" in stat
                throttled[folder] = (
                    int(stat["throttled_time"]) if is_v1 else int(stat["throttled_usec"]) * 1000
                )
        return throttled

    def _read_scheduled(self) -> dict[int | None, tuple[int, int]]:
        """Python's threads feed the devices. A runtime may have a thousand more: too many to read."""
        threads = [thread for thread in threading.enumerate() if not thread.name.startswith("sliceprof")]
        scheduled = {}
        for thread in threads[:MAX_THREADS]:
            with contextlib.suppress(ValueError):
                ran, waited, _ = map(int, _read(f"{self._proc}/task/{thread.native_id}/schedstat").split())
                scheduled[thread.native_id] = (waited, ran)
        return scheduled


def cpu_cgroups(proc: str) -> list[str]:
    """The folders of the process's CPU cgroup and of its parents, any of which may hold the quota."""
    paths: dict[str, str] = {}
    for line in _read(f"{proc}/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths |= dict.fromkeys(controllers.split(","), path)
    # Where both versions are mounted, the controller belongs to version 1 if that lists it.
    kind, path = ("cgroup", paths["cpu"]) if "cpu" in paths else ("cgroup2", paths.get("", "/"))
    for line in _read(f"{proc}/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if filesystem[:1] == [kind] and (kind == "cgroup2" or "cpu" in filesystem[-1].split(",")):
            # A container has only its own part of the tree mounted.
            root, folder = mount[3:5]
            below = [name for name in os.path.relpath(path, root).split("/") if name != "."]
            if ".." not in below:
                return [os.path.join(folder, *below[:depth]) for depth in range(len(below) + 1)]
    return []


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
