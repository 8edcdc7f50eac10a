"""Fail if a binary of moorage needs more than a bare Linux system with glibc 2.28 has.

python tools/check_libraries.py [WHEEL | FOLDER]

With neither, it checks the installation of the Python that runs it.
"""

import re
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import files
from pathlib import Path

# Before glibc 2.34, libdl and libpthread were the C library's separate parts.
ALLOWED = re.compile(r"(libc|libm|libdl|libpthread|libgcc_s|ld-linux[-\w]*)\.so\.\d+")
NEWEST = {"GLIBC": (2, 28), "GCC": (7, 0, 0)}


def is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def needed_by(binary: Path) -> list[str]:
    dump = subprocess.run(["readelf", "-d", binary], capture_output=True, text=True, check=True)
    return re.findall(r"\(NEEDED\).*\[(.+)\]", dump.stdout)


def too_new(binary: Path) -> list[str]:
    """The symbols whose versions manylinux_2_28 lacks. cmake/old_glibc.c can stand in for them."""
    command = ["readelf", "--dyn-syms", "--wide", str(binary)]
    dump = subprocess.run(command, capture_output=True, text=True, check=True)
    return [
        f"{name}@{family}_{version}"
        for name, family, version in re.findall(r"(\w+)@(GLIBC|GCC)_([\d.]+)", dump.stdout)
        if tuple(map(int, version.split("."))) > NEWEST[family]
    ]


def check(paths: list[Path]) -> int:
    binaries = [path for path in paths if path.is_file() and is_binary(path)]
    faults = [
        f"{binary.name} needs {library}"
        for binary in binaries
        for library in needed_by(binary)
        if not ALLOWED.fullmatch(library) and library != "libmoorage.so"
    ]
    faults += [f"{binary.name} needs {name}" for binary in binaries for name in too_new(binary)]
    if not {"moorage", "libmoorage.so"} <= {binary.name for binary in binaries}:
        faults.append("the command or libmoorage.so is missing")
    print("\n".join(faults) or f"{len(binaries)} binaries need only glibc 2.28 and libgcc")
    return 1 if faults else 0


def main() -> int:
    if len(sys.argv) == 1:
        return check([Path(file.locate()) for file in files("moorage") or []])
    if Path(sys.argv[1]).is_dir():
        return check(list(Path(sys.argv[1]).rglob("*")))
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[1]) as wheel:
        wheel.extractall(folder)
        return check(list(Path(folder).rglob("*")))


if __name__ == "__main__":
    sys.exit(main())
