"""Finds the bridge for the installed RMM, and builds it for `moorage doctor`."""

import importlib
import importlib.util
import subprocess

from moorage import _core
from moorage.adapters.bridge import Bridge


def installed_bridge() -> Bridge | None:
    if importlib.util.find_spec("rmm") is None:
        return None
    importlib.import_module("rmm")
    bridge: Bridge = importlib.import_module("moorage.adapters.rmm").bridge()
    return bridge


def main() -> int:
    try:
        bridge = installed_bridge()
    except (ImportError, OSError) as error:
        # No program can use it then, with or without moorage.
        print(f"RMM cannot be imported: {error}")
        return 3
    if bridge is None:
        print("RMM is not installed")
        return 3
    try:
        print(f"built: {bridge.build()}")
    except (_core.Error, OSError, subprocess.TimeoutExpired) as error:
        print(error)
        return 1
    return 0
