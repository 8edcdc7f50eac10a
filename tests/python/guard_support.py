"""Small programs that use the simulated driver, for the guard's tests."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import moorage
from engine_support import uuids

LIBRARIES = Path(moorage.__file__).absolute().parent / "lib"
GUARD = LIBRARIES / "libmoorage_guard.so"
SIMULATED_DRIVER = LIBRARIES / "simulator/libcuda.so.1"
DGX_UUIDS = uuids("dgx-1")

# Installed packages: a GPU library, and two that reach it while they are imported.
PACKAGES = {
    "gpu/__init__.py": """
        import ctypes

        driver = ctypes.CDLL("libcuda.so.1")

        def count():
            driver.cuInit(0)
            found = ctypes.c_int()
            driver.cuDeviceGetCount(ctypes.byref(found))
            return found.value

        def use(ordinal):
            context = ctypes.c_void_p()
            return (driver.cuInit(0)
                    or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
                    or driver.cuCtxSetCurrent(context))

        def allocate(size):
            return driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size))
    """,
    "eager/__init__.py": "import os\nfrom . import backend\n",
    "eager/backend.py": "import gpu\n\ngpu.use(0)\n",
    "curious/__init__.py": "import gpu\nDEVICES = gpu.count()\n",
}


class Workshop:
    """A folder of programs, with `PACKAGES` installed beside them."""

    def __init__(self, cli, folder):
        self.cli = cli
        self.folder = folder
        self.state = folder / "state"
        for name, text in PACKAGES.items():
            self.write(f"site-packages/{name}", text)
        self.env = {"PYTHONPATH": folder / "site-packages", "MOORAGE_STATE_DIR": self.state}

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def python(self, text, name="main.py"):
        """The command that runs this text from a file."""
        return [sys.executable, self.write(name, text)]

    def compile(self, name, text, *flags):
        """Build C into a program, or into a library if `name` has ".so" in it."""
        source = self.write(f"{name}.c", text)
        shared = ["-shared", "-fPIC"] if ".so" in name else []
        command = ["cc", "-w", "-D_GNU_SOURCE", *shared, source, "-o", self.folder / name, *flags]
        subprocess.run(command, check=True)
        return self.folder / name

    def moorage(self, *words, machine="dgx-1", env=None, **options):
        return self.cli.on(machine, *words, env=self.env | (env or {}), **options)

    def run(self, command, *flags, **options):
        """Two workers under `moorage run`, unless the flags say otherwise."""
        chosen = [] if "--devices" in flags else ["--devices", "0,1"]
        return self.moorage("run", "--share", "none", *chosen, *flags, "--", *command, **options)

    def doctor(self, command, *flags, **options):
        """The report of `moorage doctor`, from its JSON."""
        done = self.moorage("doctor", "--json", *flags, "--", *command, **options)
        return json.loads(done.stdout)


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


def place(site):
    return Path(site["file"]).name, site["line"]
