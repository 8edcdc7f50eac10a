"""moorage.devices, plan, run, spawn and attach."""

import json
import signal
import subprocess
import sys

import moorage
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

CVD = "CUDA_VISIBLE_DEVICES"

CUDA = """
import ctypes, os, moorage
cuda = ctypes.CDLL("libcuda.so.1")

def open_context():
    import uuid
    context, raw = ctypes.c_void_p(), ctypes.create_string_buffer(16)
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuDeviceGetUuid_v2(raw, 0) == 0
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"
"""


@pytest.fixture
def script(cli, tmp_path):
    """Run Python code as a script file on a simulated four-GPU machine."""

    def run(code, **options):
        (tmp_path / "main.py").write_text(code)
        return cli("simulate", "polaris", "--", sys.executable, tmp_path / "main.py", **options)

    return run


@st.composite
def machines(draw):
    nodes = [{"id": n, "cpus": f"{n * 4}-{n * 4 + 3}"} for n in range(draw(st.integers(1, 3)))]
    gpus = [
        {
            "uuid": f"GPU-{index:04}",
            "numa_node": draw(st.none() | st.integers(0, len(nodes) - 1)),
            "memory_bytes": draw(st.integers(2**33, 2**37)),
        }
        for index in range(draw(st.integers(2, 8)))
    ]
    return {"cpus": f"0-{len(nodes) * 4 - 1}", "numa_nodes": nodes, "gpus": gpus}


OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "devices": st.lists(st.integers(0, 2), min_size=1, max_size=3, unique=True),
        "workers_per_gpu": st.integers(1, 2),
        "tp": st.integers(1, 2),
        "visible": st.sampled_from(["own", "all", "rotated"]),
        "bind": st.sampled_from(["node", "cores", "none"]),
        "share": st.sampled_from([["cupy", "torch"], "rmm, Numba", "none"]),
        "pool_size": st.sampled_from([0.25, "10%", 2**30, 1e9, "1 GiB"]),
        "memory": st.sampled_from(["plain", "auto"]),
    },
)


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(machine=machines(), options=OPTIONS)
def test_python_and_the_command_make_the_same_plan(cli, tmp_path, machine, options):
    path = tmp_path / "machine.json"
    path.write_text(json.dumps(machine))
    words = [cli.path, "plan", "--json", "--machine", path]
    for name, value in options.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        words += ["--" + name.replace("_", "-"), text]
    done = subprocess.run(words, capture_output=True, text=True)
    try:
        assert moorage.plan(path, **options) == json.loads(done.stdout)
    except moorage.RequestError as error:
        assert (done.returncode, done.stderr) == (2, f"moorage: {error}\n")


def test_bad_options_are_value_errors_that_list_the_good_ones():
    with pytest.raises(ValueError, match=r"'pytorch'.*torch, cupy, numba, rmm, jax"):
        moorage.plan("dgx-1", share=["cupy", "pytorch"])
    with pytest.raises(moorage.RequestError, match=r"'gpus'.*devices, workers"):
        moorage.plan("dgx-1", gpus=2)
    with pytest.raises(moorage.RequestError, match="one byte or everything"):
        moorage.plan("dgx-1", pool_size=1)


def test_devices_are_the_visible_ones_and_cuda_stays_unloaded(cli):
    code = """
import moorage
print([(d["index"], d["memory_bytes"] >> 30) for d in moorage.devices()])
assert "libcuda" not in open("/proc/self/maps").read()
"""
    assert cli.python("workstation-mixed", code, env={CVD: "0"}).stdout == "[(1, 24)]\n"


def test_run_returns_the_status_from_any_thread(script):
    done = script("""
import moorage
from concurrent.futures import ThreadPoolExecutor
print("first")
print(moorage.run("sh -c 'echo $CUDA_VISIBLE_DEVICES; exit 6'", devices=[2]))
with ThreadPoolExecutor() as pool:
    print(*pool.map(lambda gpu: moorage.run(["sh", "-c", f"exit {gpu}"], devices=gpu), range(4)))
""")
    assert done.stdout == "first\n2\n6\n0 1 2 3\n"


def test_an_interrupt_stops_the_workers_and_is_then_raised(cli):
    code = """
import moorage, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    moorage.run(["sh", "-c", "echo ready; exec sleep 600"], workers=1)
except KeyboardInterrupt:
    print("interrupted")
"""
    words = ["simulate", "dgx-1", "--", sys.executable, "-c", code]
    with cli.start(*words, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "interrupted\n"


def test_spawn_returns_by_rank_though_the_script_starts_cuda_on_import(script):
    script(
        CUDA
        + """
import dataclasses
at_import = open_context()

@dataclasses.dataclass
class Seen:
    uuid: str
    total: int

def work(first, second):
    return Seen(at_import, int(os.environ["RANK"]) + first + second)

if __name__ == "__main__":
    expected = [Seen(device["uuid"], rank + 30) for rank, device in enumerate(moorage.devices())]
    assert moorage.spawn(work, [10], {"second": 20}) == expected
"""
    )


def test_spawn_raises_the_first_exception_with_its_traceback(script):
    done = script("""
import os, time, moorage

class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__("awkward")

def work(how):
    if os.environ["RANK"] == "0":
        time.sleep(600)
    if how == "crash":
        os._exit(3)
    raise KeyError("lost") if how == "raise" else Awkward(1, 2)

if __name__ == "__main__":
    for how in ["raise", "crash", "awkward"]:
        try:
            moorage.spawn(work, [how], workers=2)
        except Exception as error:
            print(type(error).__name__, error, "in work" in str(error.__cause__))
""")
    assert done.stdout.splitlines() == [
        "KeyError 'lost' True",
        "Error rank 1 (simulated GPU 1) exited with status 3 False",
        "Error rank 1 (simulated GPU 1) exited with status 1: __mp_main__.Awkward: awkward True",
    ]


def test_spawn_from_an_unguarded_script_says_so(script):
    done = script("import os, moorage; moorage.spawn(os.getpid, workers=1)", status=1)
    assert "under `if __name__" in done.stderr.splitlines()[-1]


def test_spawn_from_a_prompt_takes_cloudpickle(cli):
    code = "import moorage; print(moorage.spawn(lambda: 6 * 7, workers=2))"
    assert cli.python("dgx-1", code).stdout == "[42, 42]\n"
    done = cli.python("dgx-1", "import sys; sys.modules['cloudpickle'] = None; " + code, status=1)
    assert "install cloudpickle" in done.stderr


@pytest.mark.parametrize("visible", [None, "0,1,2,3"])
def test_attach_takes_an_address_and_is_repeatable(script, visible):
    code = """
wanted = moorage.devices()[2]
assert moorage.attach("2", pool_limit=0.5) == wanted
assert (os.environ["MOORAGE_POOL_LIMIT"], os.environ.get("RANK")) == (str(20 * 2**30), None)
assert open_context() == wanted["uuid"]
before = dict(os.environ)
assert moorage.attach("2") == moorage.attach(2, pool_limit=0.5) == moorage.attach() == wanted
assert os.environ == before
moorage.attach(1)
"""
    done = script(CUDA + code, env={CVD: visible}, status=1)
    assert (
        "cannot attach to GPU 1: CUDA has already started in this process with GPU 2" in done.stderr
    )


def test_attach_may_move_until_cuda_starts(script):
    script(CUDA + "moorage.attach(1)\nassert moorage.attach(3)['uuid'] == open_context()")


def test_attach_after_cuda_has_started_works_only_for_its_device(script):
    done = script(
        CUDA + "open_context(); print(moorage.attach(0)['index']); moorage.attach(3)", status=1
    )
    assert done.stdout == "0\n"
    assert "already started in this process with GPU 0" in done.stderr


def test_attach_hands_the_named_libraries_to_their_adapters(script):
    script("""
import sys, types, moorage
attached = []
for name in ["cupy", "numba"]:
    adapter = types.SimpleNamespace(attach=lambda name=name: attached.append(name))
    sys.modules[f"moorage.adapters.{name}"] = adapter
sys.modules["cupy"] = sys.modules["numba.cuda"] = types.ModuleType("stand-in")
moorage.attach(share=["cupy"])
moorage.attach()
assert attached == ["cupy"]
""")


def test_attach_takes_its_rank_from_the_launcher(script):
    code = "import os, moorage; print(moorage.attach()['index'], os.environ['LOCAL_RANK'])"
    assert script(code, env={"LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 4}).stdout == "3 0\n"


def test_attach_takes_paged_memory_only_in_a_guarded_process(cli):
    code = (
        "import os, moorage; moorage.attach(memory='paged')\n"
        "print(os.environ['MOORAGE_MEMORY'], os.environ['MOORAGE_SHARE'].split(',')[-1])"
    )
    one = ("dgx-1", code, "--workers", 1)
    assert cli.workers(*one).stdout == "paged native\n"
    assert cli.workers(*one, "--share", "rmm").stdout == "paged rmm\n"
    unguarded = cli.workers(*one, "--guard", "off", status=1)
    assert "start the program with `moorage wrap --memory paged`" in unguarded.stderr


def test_attach_in_a_worker_changes_only_what_it_names(cli):
    code = """
import os, moorage
before = dict(os.environ)
assert moorage.attach(pool_size=0.5)["uuid"] == before["MOORAGE_DEVICE_UUID"]
assert os.environ == before | {"MOORAGE_POOL_SIZE": str(10 * 2**30)}
"""
    cli.workers("polaris", code, "--tp", 4, "--workers-per-gpu", 2, "--headroom", "1GiB")
