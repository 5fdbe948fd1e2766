"""Native modules of the standard library that JAX does not import.

`import resource` would run a `resource.py` of the job's, or else hide that from the job for good.
"""

import importlib.util
import sys
from importlib.machinery import BuiltinImporter, PathFinder
from typing import TYPE_CHECKING, Any


def _load(name: str) -> Any:
    folders = [folder for folder in sys.path if str(folder).endswith("lib-dynload")]
    spec = BuiltinImporter.find_spec(name) or PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return importlib.import_module(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import resource as resource
else:
    resource = _load("resource")
