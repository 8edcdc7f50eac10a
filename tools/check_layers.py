"""Fail if a layer includes a header of a layer that it may not depend on."""

import re
import sys
from pathlib import Path

DEPENDS: dict[str, list[str]] = {
    "base": [],
    "machine": ["base"],
    "plan": ["machine"],
    "driver": ["base"],
    "discover": ["machine", "driver"],
    "status": ["base"],
    "gpu": ["driver"],
    "pool/fit": ["base"],
    "pool/pages": ["gpu", "pool/fit"],
    "pool/order": ["pool/pages"],
    "pool/accounts": ["pool/order"],
    "pool": ["pool/accounts"],
    "paging": ["pool", "status"],
    "peers": ["pool", "status"],
    "lines": ["status"],
    "runtime": ["paging", "peers", "lines"],
    "native": ["runtime"],
    "replay": ["runtime"],
    "guard": ["status"],
    "launch": ["plan", "discover", "status"],
    "view": ["status"],
    "doctor": ["discover", "plan", "view"],
    "options": ["plan"],
    "torchrun": ["launch", "options"],
    "simulator": ["machine"],
}
FRONTS = ["cli", "bindings"]
THROUGH_GPU = ["pool", "paging", "peers", "runtime"]


def reachable(layer: str) -> set[str]:
    below = DEPENDS if layer in FRONTS else DEPENDS[layer]
    return {layer}.union(*(reachable(other) for other in below))


def layer_of(path: str) -> str:
    """The folder of a path within src/ that is a layer."""
    first, _, rest = path.partition("/")
    nested = f"{first}/{rest.partition('/')[0]}"
    return nested if nested in DEPENDS else first


def faults_in(path: Path, layer: str) -> list[str]:
    text = path.read_text()
    included = map(layer_of, re.findall(r'^#include "(\w+/.*)"', text, re.MULTILINE))
    allowed = reachable(layer) | {"moorage"}
    faults = [f"may not include {other}/" for other in included if other not in allowed]
    if layer.partition("/")[0] in THROUGH_GPU and re.search(r"\bcuda\(\)", text):
        faults.append("may call the driver only through gpu/")
    return [f"{path}: layer {layer} {fault}" for fault in faults]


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
