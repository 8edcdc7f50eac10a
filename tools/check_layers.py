"""Fail if a folder of src/ includes a header of a folder that it may not depend on."""

import re
import sys
from pathlib import Path

#: A subfolder may include those before it.
SUBFOLDERS: dict[str, list[str]] = {
    "driver": ["table", "link", "gpu"],
    "memory": ["fit", "pages", "pool", "program", "paging", "sharing"],
    "runtime": ["ipc", "reports", "process", "native", "api"],
    "job": ["machine", "plan", "launch", "torchrun"],
    "front": ["view", "doctor", "replay", "cli", "python"],
}
#: A folder may also include whatever these may. Naming a subfolder names those before it too.
DEPENDS: dict[str, list[str]] = {
    "base": [],
    "driver": ["base"],
    "records": ["base"],
    "guard": ["records", "driver/link"],
    "memory": ["driver", "records"],
    "runtime": ["memory"],
    "job": ["driver", "records"],
    "simulator": ["job/machine"],
    "front": ["runtime", "job", "simulator"],
}
THROUGH_GPU = ("memory/", "runtime/ipc", "runtime/reports", "runtime/process", "runtime/api")


def reachable(layer: str) -> set[str]:
    folder, _, subfolder = layer.partition("/")
    order = SUBFOLDERS.get(folder, [])
    before = order[: order.index(subfolder) + 1] if subfolder else order
    own = {f"{folder}/{name}" for name in before} or {folder}
    return own.union(*(reachable(other) for other in DEPENDS[folder]))


def layer_of(path: str) -> str:
    """The folder or subfolder of a path within src/."""
    parts = path.split("/")
    return "/".join(parts[:2]) if parts[0] in SUBFOLDERS else parts[0]


def faults_in(path: Path, layer: str) -> list[str]:
    text = path.read_text()
    included = map(layer_of, re.findall(r'^#include "(\w+/.*)"', text, re.MULTILINE))
    allowed = reachable(layer) | {"moorage"}
    faults = [f"may not include {other}/" for other in included if other not in allowed]
    if layer.startswith(THROUGH_GPU) and re.search(r"\bcuda\(\)", text):
        faults.append("may call the driver only through driver/gpu/")
    return [f"{path}: {layer} {fault}" for fault in faults]


def main() -> int:
    source = Path(__file__).resolve().parent.parent / "src"
    faults = [
        fault
        for path in sorted(source.rglob("*.[ch]pp"))
        for fault in faults_in(path, layer_of(path.relative_to(source).as_posix()))
    ]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
