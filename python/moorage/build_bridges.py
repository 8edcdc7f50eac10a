"""`python -m moorage.build_bridges` compiles the bridges to PyTorch and RMM into the installation.

Every user of the installation then has them, with no compiler and no cache of their own.
"""

import subprocess
import sys

from moorage import _core
from moorage.adapters import rmm_bridge, torch_bridge


def main() -> int:
    if sys.argv[1:]:
        print(__doc__)
        return 0 if sys.argv[1] in ("-h", "--help") else 2
    status = 0
    for library, recipe in ("torch", torch_bridge), ("rmm", rmm_bridge):
        try:
            bridge = recipe.installed_bridge()
            print(f"{library}: {bridge.install() if bridge else 'not installed with CUDA'}")
        except (_core.Error, OSError, ImportError, subprocess.TimeoutExpired) as error:
            print(f"moorage: {library}: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
