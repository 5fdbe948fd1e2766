"""Finds what a frame is calling, where that is native code and so has no frame of its own.

It reads the frame's bytecode and looks names up statically. None of the job's code runs: no property, no
`__getattr__`, no `__eq__`.
"""

from __future__ import annotations

import dis
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .frames import variables

MISSING = object()

_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_LEAVE_THE_TOP = ("POP_", "STORE_", "JUMP", "KW_NAMES", "NOP", "NOT_TAKEN", "EXTENDED_ARG")
_END_A_BLOCK = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_", "RAISE_", "RERAISE")


class Name(NamedTuple):
    """An expression such as `self.lock.acquire`. It has no root if it starts with anything but a variable."""

    root: str | None = None
    is_local: bool = False
    attributes: tuple[str, ...] = ()


_UNKNOWN = Name()
_NULL = Name("<null>")


def instruction_at(code: CodeType, offset: int) -> tuple[str, Name | None]:
    """The instruction's name, and for a call what it calls."""
    stack: list[Name] = []
    at_targets: dict[int, list[Name]] = {}
    found: tuple[str, Name | None] = ("RESUME", None)
    falls_through = True
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        # Python 3.11 makes some calls in the PRECALL before their CALL.
        if instruction.offset > offset and found[0] != "PRECALL":
            break
        if (other := at_targets.pop(instruction.offset, None)) is not None:
            stack = _merge(stack, other) if falls_through else other
        elif not falls_through:
            stack = []
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            at_targets[instruction.argval] = _resize(stack, _effect(instruction, jump=True))
        found = (name, _callee(stack, instruction) if name in _CALLS else None)
        stack = _execute(stack, instruction)
        falls_through = not name.startswith(_END_A_BLOCK)
    return found


def _effect(instruction: dis.Instruction, jump: bool = False) -> int:
    if sys.version_info[:2] == (3, 11) and instruction.opname in ("PRECALL", "CALL"):
        return -1 - (instruction.arg or 0) if instruction.opname == "CALL" else 0
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _resize(stack: list[Name], effect: int) -> list[Name]:
    return stack + [_UNKNOWN] * effect if effect >= 0 else stack[:effect]


def _merge(one: list[Name], other: list[Name]) -> list[Name]:
    pairs = zip(reversed(one), reversed(other), strict=False)
    return [a if a == b else _UNKNOWN for a, b in pairs][::-1]


def _callee(stack: list[Name], call: dis.Instruction) -> Name:
    operands = 1 - _effect(call)
    if len(stack) < operands:
        return _UNKNOWN
    return next((operand for operand in stack[-operands:] if operand != _NULL), _UNKNOWN)


def _execute(stack: list[Name], instruction: dis.Instruction) -> list[Name]:
    """Follows names and attributes through one instruction. Whatever else it makes is unknown."""
    name, value, effect = instruction.opname, instruction.argval, _effect(instruction)
    if name in ("LOAD_GLOBAL", "LOAD_NAME"):
        return [*stack, *[_NULL] * (effect - 1), Name(value)]
    if name.startswith(_LOCAL_LOADS):
        variables = (value,) if isinstance(value, str) else value[name.startswith("STORE") :]
        return _resize(stack, effect - len(variables)) + [Name(variable, True) for variable in variables]
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        owner = stack[-1] if stack else _UNKNOWN
        return stack[:-1] + [owner._replace(attributes=(*owner.attributes, value))] * (1 + effect)
    if name == "PUSH_NULL":
        return [*stack, _NULL]
    stack = _resize(stack, effect)
    if effect > 0 or name == "PRECALL" or name.startswith(_LEAVE_THE_TOP):
        return stack
    return [*stack[:-1], _UNKNOWN]


def resolve(frame: FrameType, name: Name) -> list[Any]:
    """The values of the root and of each attribute in turn, as far as the first that is `MISSING`."""
    import inspect  # JAX has loaded it by now, and it would slow every other process's start.

    if name.root is None:
        return [MISSING]
    if name.is_local:
        values = [_local(frame, name.root)]
    else:
        values = [dict.get(frame.f_globals, name.root, frame.f_builtins.get(name.root, MISSING))]
    for attribute in name.attributes:
        if values[-1] is not MISSING:
            values.append(inspect.getattr_static(values[-1], attribute, MISSING))
    return values


def _local(frame: FrameType, name: str) -> Any:
    code = frame.f_code
    if not code.co_flags & 1:  # A class body's namespace is the job's own mapping.
        return MISSING
    if sys.version_info >= (3, 13):
        return frame.f_locals.get(name, MISSING)
    if sys.version_info >= (3, 12):
        import ctypes

        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
        try:
            return signature(("PyFrame_GetVar", ctypes.pythonapi))(frame, name)
        except NameError:
            return MISSING
    # Here f_locals copies every variable into a dict that stays with the frame, and would keep old arrays on
    # the device. So it is emptied again, which is safe only where neither the job nor a debugger uses it.
    if frame.f_trace is not None or {"locals", "vars", "exec", "eval", "f_locals"} & set(code.co_names):
        return MISSING
    copy = variables(frame)
    value = copy.get(name, MISSING)
    copy.clear()
    return value
