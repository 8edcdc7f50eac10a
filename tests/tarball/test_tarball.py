"""What the tarball does, on the simulator. `make tarball-test` runs these."""

import json
import subprocess
import sys
import time

import pytest

INSIDE = "/any where/bin/moorage"


def in_root(root, *words):
    sandbox = ["bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--clearenv"]
    mounts = ["--ro-bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    return run(*sandbox, *mounts, "--ro-bind", "/sys", "/sys", *words)


def run(*words, **options):
    return subprocess.run(words, input="\n", capture_output=True, text=True, timeout=60, **options)


def wrapped(moorage, *flags):
    return [moorage, "simulate", "wsl2", "--", moorage, "wrap", *flags, "--"]


@pytest.fixture
def env(tmp_path):
    return {"PATH": "/usr/bin:/bin", "MOORAGE_STATE_DIR": str(tmp_path / "state")}


@pytest.mark.parametrize("memory", ["overflow", "paged"])
def test_a_c_program_runs_at_one_and_a_half_times_its_limit(root, program, memory):
    assert not list(root.glob("**/python*"))
    done = in_root(root, *wrapped(INSIDE, "--pool-limit=64MiB", "--memory", memory), program, "96")
    assert (done.returncode, done.stdout) == (0, "96 MiB are right\n" * 2)
    assert "paging begins" in done.stderr and done.stderr.count("\n") == 1


def test_the_limit_holds_without_paging(root, program):
    done = in_root(root, *wrapped(INSIDE, "--pool-limit=64MiB"), program, "96")
    assert done.returncode == 1 and "cuMemAlloc gave 2" in done.stderr


SLEEPER = """
import ctypes, importlib.util, os, sys
assert importlib.util.find_spec("moorage") is None and "PYTHONPATH" not in os.environ
cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
data, size = os.urandom(8 << 20), ctypes.c_size_t(8 << 20)
found = ctypes.create_string_buffer(len(data))
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context), cuda.cuMemAlloc_v2(ctypes.byref(block), size)
cuda.cuMemcpyHtoD_v2(block, data, size)
print(cuda.moorage_sim_device_bytes(0) >= len(data), flush=True)
input()
print(cuda.moorage_sim_device_bytes(0), cuda.cuMemcpyDtoH_v2(found, block, size), found.raw == data)
"""


@pytest.mark.parametrize("flags", [[], ["-I"]])
def test_a_python_without_the_package_sleeps_and_wakes(folder, env, tmp_path, flags):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    moorage = folder / "bin/moorage"
    words = [*wrapped(moorage), tmp_path / "venv/bin/python", *flags, "-c", SLEEPER]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, env=env, text=True, **pipes) as sleeper:
        assert sleeper.stdout.readline() == "True\n"
        deadline = time.monotonic() + 30
        while (done := run(moorage, "sleep", str(sleeper.pid), env=env)).returncode != 0:
            assert time.monotonic() < deadline, done.stderr
            time.sleep(0.1)
        assert sleeper.communicate("\n") == ("0 0 True\n", "")


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("flag", "value"),
    [("--pool-limit=1GiB", " True"), ("--memory=paged", " True"), ("--memory=managed", "False")],
)
def test_expandable_segments_give_way_only_to_a_mode_without_pages(folder, env, name, flag, value):
    settings = "roundup_power2_divisions:[256:1,>:2],expandable_segments:{},backend:native"
    env[name] = settings.format(" True")
    done = run(*wrapped(folder / "bin/moorage", flag), "printenv", name, env=env)
    assert done.stdout.strip() == settings.format(value)
    assert ("turned off" in done.stderr) == (value == "False")


def test_it_says_that_a_library_cannot_be_shared_by_name(folder, env):
    done = run(*wrapped(folder / "bin/moorage", "--share", "torch"), "true", env=env)
    assert done.returncode == 0 and "no Python adapters, so torch will not" in done.stderr


def test_it_has_the_licences_of_what_is_compiled_in(folder):
    assert {path.name for path in (folder / "share/doc/moorage/licenses").iterdir()} == {
        *("LICENSE", "NOTICE", "libstdc++", "libhwloc-dev", "libfmt-dev", "libcli11-dev"),
        *("nlohmann-json3-dev", "liblzma-dev", "libtomlplusplus-dev"),
    }


def test_doctor_says_how_to_get_what_it_lacks(root, folder):
    done = in_root(root, INSIDE, "simulate", "wsl2", "--", INSIDE, "doctor", "--json")
    checks = {check["topic"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 0 and "PyTorch" not in checks
    assert checks["memory"]["level"] == checks["containers"]["level"] == "ok"
    assert checks["Python"]["level"] == "note" and "with pip" in checks["Python"]["text"]
