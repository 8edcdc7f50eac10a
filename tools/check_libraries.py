"""Fail if a binary of moorage needs a library that a bare Linux system lacks.

python tools/check_libraries.py [WHEEL]

Without a wheel, it checks the installation of the Python that runs it.
"""

import re
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import files
from pathlib import Path

# Before glibc 2.34, libdl and libpthread were the C library's separate parts.
ALLOWED = re.compile(r"(libc|libm|libdl|libpthread|libstdc\+\+|libgcc_s|ld-linux[-\w]*)\.so\.\d+")


def is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def needed_by(binary: Path) -> list[str]:
    dump = subprocess.run(["readelf", "-d", binary], capture_output=True, text=True, check=True)
    return re.findall(r"\(NEEDED\).*\[(.+)\]", dump.stdout)


def check(paths: list[Path]) -> int:
    binaries = [path for path in paths if path.is_file() and is_binary(path)]
    faults = [
        f"{binary.name} needs {library}"
        for binary in binaries
        for library in needed_by(binary)
        if not ALLOWED.fullmatch(library) and library != "libmoorage.so"
    ]
    if not {"moorage", "libmoorage.so"} <= {binary.name for binary in binaries}:
        faults.append("the command or libmoorage.so is missing")
    print("\n".join(faults) or f"{len(binaries)} binaries need only the C and C++ libraries")
    return 1 if faults else 0


def main() -> int:
    if len(sys.argv) == 1:
        return check([Path(file.locate()) for file in files("moorage") or []])
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[1]) as wheel:
        wheel.extractall(folder)
        return check(list(Path(folder).rglob("*")))


if __name__ == "__main__":
    sys.exit(main())
