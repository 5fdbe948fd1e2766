"""Cargo forbids circles between crates. This forbids them between the files of one.

A name counts for the file that defines it, so a module may re-export its children's.
"""

import graphlib
import re

import pytest
from harness import ROOT

USE = re.compile(r"(pub(?:\(\w+\))? )?use ([^;]*);")
CRATES = sorted(
    manifest.parent
    for manifest in [ROOT / "Cargo.toml", *ROOT.glob("[a-z]*/Cargo.toml"), *ROOT.glob("crates/*/Cargo.toml")]
)


def flatten(tree):
    """`a::{b, c}` gives `a::b` and `a::c`."""
    prefix, _, names = tree.rstrip("}").partition("{")
    return [(prefix + name.strip()).removesuffix("::self") for name in names.split(",") if name.strip()] or [
        tree
    ]


class Crate:
    def __init__(self, source):
        self.code = {}
        for file in source.rglob("*.rs"):
            module = tuple(part for part in file.relative_to(source).with_suffix("").parts if part != "mod")
            code = re.sub(r"//.*", "", file.read_text().partition("#[cfg(test)]\nmod tests {")[0])
            if "tests" not in module:
                self.code[() if module in [("lib",), ("main",)] else module] = code

    def absolute(self, module, path):
        """None for a path into another crate."""
        first, *rest = path.partition(" as ")[0].split("::")
        if first == "super":
            return self.absolute(module[:-1], "::".join(rest if rest[0] == "super" else ["self", *rest]))
        if first in ("crate", "self"):
            return (*module, *rest) if first == "self" else tuple(rest)
        return (*module, first, *rest) if (*module, first) in self.code else None

    def imports(self, module):
        """Gives each import's name in `module`, its path, and whether it is a re-export."""
        for is_public, tree in USE.findall(self.code[module]):
            for path in flatten(tree):
                if found := self.absolute(module, path):
                    yield re.split("::| as ", path)[-1], found, bool(is_public)

    def owner(self, path):
        module = next(path[:length] for length in range(len(path), -1, -1) if path[:length] in self.code)
        rest = path[len(module) :]
        onward = (found for name, found, _ in self.imports(module) if rest and name == rest[0])
        return next((self.owner(found + rest[1:]) for found in onward), module)

    def dependencies(self, module):
        body = re.sub(r'"[^"]*"|mod \w+;', "", USE.sub("", self.code[module]))
        paths = [self.absolute(module, path) for path in re.findall(r"(?<![\w:])[a-z_]+(?:::\w+)+", body)]
        for name, path, is_public in self.imports(module):
            if not is_public or re.search(rf"(?<![\w.]){re.escape(name)}\b", body):
                paths += [(*path, item) for item in re.findall(rf"\b{re.escape(name)}::(\w+)", body)] or [
                    path
                ]
        return {self.owner(path) for path in paths if path} - {module}


@pytest.mark.parametrize(
    "folder", [one for one in CRATES if (one / "src").exists()], ids=lambda one: one.name
)
def test_no_files_import_each_other_in_a_circle(folder):
    crate = Crate(folder / "src")
    graph = {module: crate.dependencies(module) for module in crate.code}

    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)


def test_a_circle_is_seen(tmp_path):
    for name, code in {"lib": "mod a; mod b;", "a": "use crate::b::B;", "b": "use crate::a::A;"}.items():
        (tmp_path / f"{name}.rs").write_text(code)
    crate = Crate(tmp_path)

    assert (crate.dependencies(("a",)), crate.dependencies(("b",))) == ({("b",)}, {("a",)})
