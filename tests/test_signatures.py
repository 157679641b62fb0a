import importlib
import inspect
import pkgutil

import unirank

# Importing these modules has side effects, or needs Triton.
SKIPPED_MODULE_SUFFIXES = ("__main__", "worker_start", "_kernels")


def test_inspect_signature_evaluates_all_annotations():
    """`help()` evaluates annotations, and fails on a name that is imported only under `TYPE_CHECKING`."""
    signatures = []
    for module_info in pkgutil.walk_packages(unirank.__path__, "unirank."):
        if module_info.name.endswith(SKIPPED_MODULE_SUFFIXES):
            continue
        definitions = [
            item
            for item in vars(importlib.import_module(module_info.name)).values()
            if callable(item) and getattr(item, "__module__", None) == module_info.name
        ]
        members = [member for item in definitions if inspect.isclass(item) for member in vars(item).values()]
        signatures += [inspect.signature(item) for item in definitions + members if inspect.isfunction(item)]
    assert len(signatures) > 500
