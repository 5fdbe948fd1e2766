"""Reads an export with Perfetto's own protobuf definitions, and its source with JAX's reader."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jax.profiler import ProfileData
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent


def events(file: Path) -> list[Any]:
    planes = ProfileData.from_file(str(file)).planes
    return [event for plane in planes for line in plane.lines for event in line.events]


def slices(path: Path) -> list[tuple[str, str, str, int, int, dict[str, Any]]]:
    """Every slice as (process, track, name, start, end, annotations), paired as Perfetto pairs them."""
    interned: dict[int, tuple[dict[int, str], dict[int, str], dict[int, str]]] = {}
    stacks: dict[int, list[tuple[str, int, dict[str, Any]]]] = defaultdict(list)
    clock: dict[int, int] = defaultdict(int)
    tracks, found = {}, []
    for packet in Trace.FromString(path.read_bytes()).packet:
        if packet.sequence_flags & packet.SEQ_INCREMENTAL_STATE_CLEARED:
            interned[packet.trusted_packet_sequence_id] = {}, {}, {}
        names, keys, texts = interned[packet.trusted_packet_sequence_id]
        names.update((entry.iid, entry.name) for entry in packet.interned_data.event_names)
        keys.update((entry.iid, entry.name) for entry in packet.interned_data.debug_annotation_names)
        texts.update((e.iid, e.str.decode()) for e in packet.interned_data.debug_annotation_string_values)
        if packet.HasField("track_descriptor"):
            tracks[packet.track_descriptor.uuid] = packet.track_descriptor
        if not packet.HasField("track_event"):
            continue
        event, now = packet.track_event, packet.timestamp
        track, stack = tracks[event.track_uuid], stacks[event.track_uuid]
        assert now >= clock[track.uuid], "sorting by time would pair this track's slices differently"
        clock[track.uuid] = now
        if event.type != TrackEvent.TYPE_SLICE_END:
            values = {
                keys[a.name_iid]: texts[a.string_value_iid]
                if a.string_value_iid
                else getattr(a, a.WhichOneof("value"))
                for a in event.debug_annotations
            }
            stack.append((names[event.name_iid], now, values))
        if event.type != TrackEvent.TYPE_SLICE_BEGIN:
            name, start, values = stack.pop()
            found.append(
                (tracks[track.parent_uuid].process.process_name, track.name, name, start, now, values)
            )
    assert not any(stacks.values())
    return found


def assert_same_events(
    exported: Path, traces: Iterable[Path], shifts: Mapping[str, int] | None = None
) -> None:
    """The export holds exactly the events of `traces`, each to the nanosecond."""
    source = []
    for path in traces:
        host = path.name.removesuffix(".xplane.pb")
        shift = (shifts or {}).get(host, 0)
        for plane in ProfileData.from_file(str(path)).planes:
            source += [
                (f"{host} {plane.name}", event.name, int(event.start_ns) + shift, event.duration_ns)
                for line in plane.lines
                for event in line.events
            ]
    ours = [
        (process, values.get("long_name", name), start, end - start)
        for process, _, name, start, end, values in slices(exported)
    ]
    assert len(ours) == len(source) > 0
    for one, other in zip(sorted(ours), sorted(source), strict=True):
        assert one[:3] == other[:3]
        assert abs(one[3] - other[3]) <= 1
