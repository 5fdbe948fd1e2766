"""Reads PyTorch's Flight Recorder, which counts each group's collectives as they begin and end."""

import json
import sys
from typing import Any

Dump = dict[str, Any]


def counters() -> list[tuple[int, int]]:
    """For each group, how many were called and how many have ended. This takes microseconds."""
    groups = [group for dump in _dumps(False) for group in dump.get("pg_status", {}).values()]
    return [(int(it["last_enqueued_collective"]), int(it["last_completed_collective"])) for it in groups]


def unfinished() -> int | None:
    """`None` if the recorder is off, as it is by default in some releases."""
    groups = counters()
    return sum(called > ended for called, ended in groups) if groups else None


def describe(is_stalled: bool) -> Dump:
    """For the stacks. Entries keep the GIL for 30 ms and ask CUDA's events, so only a stall reads them."""
    entries = [entry for dump in _dumps(True) for entry in dump.get("entries", [])] if is_stalled else []
    pending = [entry for entry in entries if not entry.get("retired") and entry.get("state") != "completed"]
    entry = pending[0] if pending else max(entries, key=lambda it: it.get("time_created_ns", 0), default=None)
    collective = entry and {
        "name": entry["profiling_name"].rpartition(":")[2],
        "group": str(entry["process_group"][0]),
        "number": entry["p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"],
        "has_ended": not pending,
    }
    return {"unfinished_runs": unfinished(), "collective": collective}


def _dumps(has_entries: bool) -> list[Dump]:
    """Each backend has a recorder of its own. From 2.16 one function serves most of them, by name."""
    native = vars(getattr(sys.modules["torch"]._C, "_distributed_c10d", sys))
    texts = []
    if legacy := native.get("_dump_nccl_trace_json"):
        texts.append(legacy(has_entries, False))
    if dump := native.get("_dump_fr_trace_json"):
        texts.append(dump(has_entries, False))
        if "backend" in (dump.__doc__ or "").partition("\n")[0]:
            texts += [dump(has_entries, False, backend=name) for name in _other_backends()]
    return [json.loads(text) for text in dict.fromkeys(texts)]


def _other_backends() -> set[str]:
    configs = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_backend_config.values())
    names = {part.rpartition(":")[2] for config in configs for part in config.split(",")} - {"gloo"}
    return names | {"nccl2"} if "nccl" in names else names
