"""Programs and surroundings that a preloaded library or an import hook easily disturbs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from guard_support import GUARD, LIBRARIES, SIMULATED_DRIVER, Workshop

# The root of a glibc 2.28 to really run on, such as that of conda-forge's sysroot_linux-64=2.28.
OLD_ROOT = os.environ.get("GUARD_TEST_GLIBC")


@pytest.fixture
def shop(cli, tmp_path):
    return Workshop(cli, tmp_path)


def alone(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "start",
    [
        "python -I job.py",
        "python -W ignore -sE job.py",
        "python -X utf8 -S -m job",
        "python -I - <job.py",
        "PYTHONPATH=mine python job.py",
        "PYTHONPATH=mine:$PYTHONPATH python -X dev job.py -I",
        "unset PYTHONPATH; python job.py",
    ],
)
def test_libraries_join_however_python_is_started(shop, start):
    shop.write("jax.py", "")
    shop.write("mine/sitecustomize.py", "MINE = True")
    shop.write(
        "job.py",
        """
        import sys
        print(sorted(globals()), sys.path, hasattr(sys.modules.get("sitecustomize"), "MINE"))
        sys.path.insert(0, ".")
        import jax
        print("moorage.adapters.jax" in sys.modules)
        """,
    )
    seen = {}
    for front in "simulate dgx-1", "wrap":
        done = shop.cli(*front.split(), "sh", "-c", start, env=shop.env, cwd=shop.folder)
        seen[front] = done.stdout.splitlines()
        # The adapter may complain of this empty JAX, and so shows too that it has run.
        assert all(line.startswith("moorage: jax") for line in done.stderr.splitlines())
    assert seen["wrap"] == [seen["simulate dgx-1"][0], "True"]


def test_a_python_that_cannot_be_reached_says_so_and_runs(shop):
    done = shop.cli("wrap", sys.executable, "-IX", "dev", "-c", "print('ran')")
    assert done.stdout == "ran\n"
    assert "keep their own allocators" in done.stderr


def test_address_sanitizer_keeps_the_programs_own_options(shop):
    code = """
        const char* __asan_default_options() { return "exitcode=42"; }
        int main() { char* block = malloc(1); free(block); return *block; }
    """
    program = shop.compile("sanitized", "#include <stdlib.h>\n" + code, "-fsanitize=address")
    assert "heap-use-after-free" in shop.cli("wrap", program, status=42).stderr
    shop.cli("wrap", program, env={"ASAN_OPTIONS": "exitcode=43"}, status=43)


PROBE = """
    #include <stdio.h>
    int cuInit(unsigned) __attribute__((weak));
    int (*kept)(unsigned) = cuInit;
    int probe() { return printf("%d %d\\n", kept != 0, cuInit ? cuInit(0) : -1) < 0; }
"""


def test_a_weak_reference_finds_a_driver_only_if_there_is_one(shop):
    main = "int main() { return probe(); }"
    library = shop.compile("libprobe.so", PROBE)
    for program in (
        shop.compile("probes", PROBE + main, "-Wl,-z,relro,-z,now"),
        shop.compile("links", main, library),
    ):
        done = shop.cli("wrap", program)
        assert (done.stdout, done.stderr) == (alone(program), "") == ("0 -1\n", "")
    driven = shop.compile("driven", PROBE + main, "-Wl,--no-as-needed", SIMULATED_DRIVER)
    assert shop.moorage("wrap", driven).stdout == "1 0\n"
    absent = PROBE.replace("cuInit", "cuLaunchGrid")  # The guard has it, and this driver has not.
    older = shop.compile("older", absent + main, "-Wl,--no-as-needed", SIMULATED_DRIVER)
    assert shop.moorage("wrap", older).stdout == "0 -1\n"


def test_a_call_to_a_driver_that_is_missing_says_so(shop):
    """This library is bound before the guard can hide its names from it."""
    library = shop.compile("libbold.so", "int start() { return cuInit(0); }", "-Wl,-z,now")
    main = "int start(); int main() { start(); }"
    program = shop.compile("bold", main, library, "-Wl,--allow-shlib-undefined")
    assert "--guard off" in shop.cli("wrap", program, status=None).stderr


ALLOCATES = """
    #include <stdio.h>
    int main() {
      void *context, *block;
      if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
      printf("%d %d\\n", cuMemAlloc_v2(&block, 1L << 20), cuMemAlloc_v2(&block, 1L << 30));
    }
"""


def test_a_path_with_a_space_keeps_the_guard_and_the_pool(shop):
    prefix = shop.folder / "my tools"
    shutil.copytree(LIBRARIES, prefix / "moorage/lib")
    (prefix / "bin").mkdir()
    command = shutil.copy(shop.cli.path, prefix / "bin")
    program = shop.compile("allocates", ALLOCATES, SIMULATED_DRIVER)
    replacing = ["env", f"LD_LIBRARY_PATH={SIMULATED_DRIVER.parent}", program]
    words = [command, "wrap", "--pool-limit", "64MiB", *replacing]
    done = shop.cli("simulate", "dgx-1", *words, env=shop.env)
    assert done.stdout == "0 2\n"
    assert "LD_PRELOAD" not in done.stderr


def test_the_guard_asks_for_nothing_that_glibc_2_28_lacks():
    versions = re.findall(r"Name: GLIBC_(\S+)", alone("readelf", "--version-info", GUARD))
    assert max(tuple(map(int, version.split("."))) for version in versions) <= (2, 28)
    # That glibc has these functions in libraries of their own, and insists on hearing so.
    assert {"libdl.so.2", "libpthread.so.0"} <= set(
        re.findall(r"File: (\S+)", alone("readelf", "--version-info", GUARD))
    )


@pytest.mark.skipif(not OLD_ROOT, reason="GUARD_TEST_GLIBC names no glibc 2.28")
def test_a_child_runs_on_glibc_2_28(shop):
    libraries = Path(OLD_ROOT, "lib64")
    (loader,) = libraries.glob("ld-linux-*")
    code = """
        #include <dlfcn.h>
        int main() {
          puts(dlsym(RTLD_DEFAULT, "moorage_guard_link") ? "guarded" : "alone");
          return system("true");
        }
    """
    old = [f"--sysroot={OLD_ROOT}", f"-B{OLD_ROOT}/usr/lib64", f"-L{libraries}", "-ldl"]
    program = shop.compile("old", code, *old)
    done = shop.cli("wrap", loader, "--library-path", libraries, program)
    assert (done.stdout, done.stderr) == ("guarded\n", "")
