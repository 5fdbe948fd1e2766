"""The messages of `proto/tensorflow/xplane.proto`, compiled on import."""

import tempfile
from typing import Any

from google.protobuf import descriptor_pb2, message_factory  # type: ignore[import-untyped]
from grpc_tools import protoc  # type: ignore[import-untyped]

from harness.lab import ROOT


def _compile() -> dict[str, Any]:
    with tempfile.NamedTemporaryFile() as out:
        if protoc.main(["protoc", f"-I{ROOT / 'proto'}", f"-o{out.name}", "tensorflow/xplane.proto"]):
            raise ImportError("xplane.proto does not compile")
        return dict(message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(out.read()).file))


_MESSAGES = _compile()
XSpace, XPlane, XLine = (_MESSAGES[f"tensorflow.profiler.{name}"] for name in ["XSpace", "XPlane", "XLine"])


def encode(message: Any) -> bytes:
    """Protobuf merges messages that are joined end to end, so the result can be a piece of a larger one."""
    return bytes(message.SerializeToString(deterministic=True))
