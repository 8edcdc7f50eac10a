"""A program closes the logs and sockets that it finds open, as a daemon does, and opens a file of
its own under the same numbers. It forks, and goes on allocating and exporting.
Wrapped, its allocations are logged.

Right: its files stay open and hold only what it wrote, and the log goes on.
"""

import os
import time
from pathlib import Path

from common import Gpu, KiB, check, expect


def program():
    gpu = Gpu()
    shared = gpu.allocate(KiB)
    gpu.export(shared)
    taken = []
    with open("mine", "w") as mine:
        for link in Path("/proc/self/fd").iterdir():
            target = os.readlink(link) if link.is_symlink() else ""
            if "/logs/" in target or target.startswith("socket:"):
                taken.append(os.dup2(mine.fileno(), int(link.name)))
    if (child := os.fork()) == 0:
        os._exit(not all(os.path.exists(f"/proc/self/fd/{fd}") for fd in taken))
    expect(os.waitpid(child, 0)[1] == 0, "a forked child lost a file")
    gpu.free(shared)
    gpu.export(gpu.allocate(KiB))
    for _ in range(12):
        gpu.allocate(12345)
        time.sleep(0.1)
    expect(all(os.path.samestat(os.fstat(fd), os.stat("mine")) for fd in taken), "a file was lost")
    return "it has ended"


def scenario(machine):
    logs = machine.folder / "logs"
    machine.start(program, wrap=["--log-allocations", "--log-dir", logs]).finish()
    expect((machine.folder / "mine").read_text() == "", "something was written to its file")
    rows = sum(log.read_text().count(",12345,") for log in logs.rglob("*.csv"))
    expect(rows == 12 * machine.wrapped, f"the log has {rows} of the 12 allocations")
    return "its files were left alone"


check(scenario)
