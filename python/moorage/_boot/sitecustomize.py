"""Runs at the start of every Python process in a worker, then hands over to the user's own.

It must cost next to nothing, and must not trouble an interpreter too old for moorage.
"""

import os
import sys

if sys.version_info[0] >= 3:  # noqa: UP036
    import importlib.machinery
    import importlib.util

    _folder = os.path.dirname(os.path.abspath(__file__))
    if sys.version_info >= (3, 10):  # noqa: UP036
        importlib.import_module("_moorage_imports").watch_from_environment()

    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
    _spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if _spec is not None and _spec.loader is not None:
        # The import system returns whatever stands under this name when we finish.
        sys.modules["_moorage_sitecustomize"] = sys.modules[__name__]
        sys.modules[__name__] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[__name__])
