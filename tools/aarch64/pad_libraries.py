"""Make a folder of Arm libraries fit for `qemu -p 65536`: pad_libraries.py FOLDER

A kernel maps the whole of a last page, and qemu only the part that a file or a segment covers. But
a library's zeroed data begins in the rest of that page, and the loader allocates from its own.
"""

import os
import struct
import sys
from pathlib import Path

PAGE = 64 << 10
PT_LOAD = 1
#: Elf64_Phdr: type, flags, offset, two addresses, sizes in the file and in memory, and alignment.
SEGMENT = struct.Struct("<IIQQQQQQ")


def extend_last_segment(path: Path) -> None:
    image = bytearray(path.read_bytes())
    (first,), (count,) = struct.unpack_from("<Q", image, 32), struct.unpack_from("<H", image, 56)
    places = range(first, first + count * SEGMENT.size, SEGMENT.size)
    last = max(at for at in places if SEGMENT.unpack_from(image, at)[0] == PT_LOAD)
    *before, size, alignment = SEGMENT.unpack_from(image, last)
    end = before[3] + size
    SEGMENT.pack_into(image, last, *before, size + -end % PAGE, alignment)
    path.write_bytes(image)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    extend_last_segment(folder / "ld-linux-aarch64.so.1")
    for library in folder.glob("*.so.*"):
        if not library.is_symlink():
            size = library.stat().st_size
            os.truncate(library, size + -size % PAGE)
