"""What a program asks of the real RMM still holds on the pool."""

import subprocess
import sys

import pytest
from moorage import _core
from test_sharing import STREAM_OF

PRELUDE = f"""{STREAM_OF}
import rmm, rmm._cuda.gpu
from rmm import mr
# RMM's own copy of CUDA's runtime does not run on the simulator, so these answer for it.
devices = [0]
for module in rmm._cuda.gpu, rmm.pylibrmm.memory_resource._memory_resource:
    module.getDevice, module.setDevice = lambda: devices[-1], devices.append
MiB = 1 << 20
def fits(size, device=0):
    try:
        return bool(mr.get_per_device_resource(device).allocate(size))
    except MemoryError:
        return False
def live(library="rmm", device=0):
    return moorage.stats(device)["libraries"][library]["live_bytes"]
def seems_untouched():
    "As cudf.pandas and cuml.accel ask, before they choose managed memory."
    return isinstance(mr.get_current_device_resource(), mr.CudaMemoryResource)
"""


@pytest.fixture(params=["bridge", "callback"])
def run(request, cli, tmp_path):
    def run(code, *flags, **env):
        if request.param == "callback":
            flags += ("--guard", "off")
            env |= {"CXX": "false", "MOORAGE_CACHE_DIR": tmp_path / "cache"}
        command = ["wrap", *flags, "--", sys.executable, "-c", PRELUDE + code]
        return cli.on("dgx-1", *command, env=env, cwd=tmp_path)

    return run


def test_the_resource_is_of_the_kind_that_the_program_asked_for(run):
    code = """
assert seems_untouched() and fits(MiB) and live() == MiB
print(stream_of(mr.get_current_device_resource().allocate(512)))
rmm.reinitialize(True, initial_pool_size="8MiB")
pool = mr.get_current_device_resource()
assert isinstance(pool, mr.PoolMemoryResource) and not seems_untouched()
print(stream_of(pool.allocate(512)), pool.pool_size())
rmm.reinitialize()
assert seems_untouched() and fits(MiB) and live() == 2 * MiB + 1024
"""
    assert run(code).stdout.split() == [str(_core.ANY_STREAM), "0", str(8 << 20)]


def test_what_a_pool_calls_its_size_is_not_also_free(run):
    code = """
def taken():
    return at_first - moorage._core.memory_info(0)[0]
at_first = moorage._core.memory_info(0)[0]
rmm.reinitialize(True, initial_pool_size="512MiB")
for size in 128 * MiB, 512 * MiB:
    mr.get_current_device_resource().allocate(size)
    assert taken() == mr.get_current_device_resource().pool_size() >= 512 * MiB
rmm.reinitialize(True, initial_pool_size="2GiB")
assert taken() == 2048 * MiB
rmm.reinitialize()
assert taken() == 640 * MiB
"""
    run(code)


def test_a_mode_beyond_the_gpu_is_kept_unless_cudf_pandas_is_told_otherwise(run):
    code, flags = "print(seems_untouched())", ("--memory", "overflow")
    assert run(code, *flags).stdout == "False\n"
    assert run(code, *flags, CUDF_PANDAS_RMM_MODE="managed").stdout == "True\n"


def test_the_cap_holds_on_the_devices_that_are_named(run):
    code = """
hooks = []
rmm.register_reinitialize_hook(hooks.append, "ran")
rmm.reinitialize(pool_allocator=True, maximum_pool_size="64 MiB", devices=[1, 2])
assert [fits(48 * MiB, device) for device in (0, 0, 1, 1, 2, 2)] == [1, 1, 1, 0, 1, 0]
assert (live(device=0), live(device=1), hooks) == (96 * MiB, 48 * MiB, ["ran"])
rmm.reinitialize(maximum_pool_size=MiB, devices=1)  # Without a pool, RMM ignores it.
assert fits(48 * MiB, 1)
"""
    run(code)


def test_devices_may_be_named_by_anything_that_rmm_can_iterate(run):
    code = """
import numpy
for named in numpy.arange(1, 3), iter([1, 2]):
    rmm.reinitialize(pool_allocator=True, devices=named)
    resources = map(mr.get_per_device_resource, range(3))
    assert [isinstance(one, mr.PoolMemoryResource) for one in resources] == [0, 1, 1]
    rmm.reinitialize(managed_memory=True, devices=iter([1]))
    assert type(mr.get_per_device_resource(1)) is mr.ManagedMemoryResource
"""
    run(code)


def test_only_devices_in_use_are_logged_and_each_in_its_own_file(run):
    code = """
def logs():
    names = rmm.get_log_filenames()
    return {device: name and pathlib.Path(name).name for device, name in names.items()}
rmm.enable_logging("first.csv")
assert logs() == {0: "first.dev0.csv"}
rmm.disable_logging()
assert logs() == {0: None}
rmm.reinitialize(pool_allocator=True, devices=[0, 2], logging=True, log_file_name="log.csv")
assert logs() == {0: "log.dev0.csv", 2: "log.dev2.csv"} and devices[-1] == 0
assert fits(12345, 2) and live(device=2) > 0
mr.get_per_device_resource(2).flush()
assert ",12345," in open("log.dev2.csv").read()
"""
    run(code)


@pytest.mark.parametrize(
    "choice",
    [
        "rmm.reinitialize(managed_memory=True)",
        "mr.set_current_device_resource(mr.PrefetchResourceAdaptor(mr.ManagedMemoryResource()))",
    ],
)
def test_managed_memory_is_left_to_rmm_with_one_notice(run, choice):
    code = f"""
for _ in range(2):
    {choice}
resource = mr.get_current_device_resource()
assert type(getattr(resource, "upstream_mr", resource)) is mr.ManagedMemoryResource
assert fits(MiB, 1) and live(device=1) == MiB
"""
    assert run(code).stderr.count("rmm keeps its own memory: the program chose managed") == 1


def test_cupy_through_rmm_is_counted_as_cupy_unless_rmm_must_see_it(cli):
    code = """
import types, cupy, rmm.allocators.cupy as hook
# The real buffer needs CUDA's runtime.
def buffer(size, stream, mr=None):
    source = mr or rmm.mr.get_current_device_resource()
    return types.SimpleNamespace(size=size, ptr=source.allocate(size))
rmm.DeviceBuffer = rmm.pylibrmm.device_buffer.DeviceBuffer = buffer
cupy.cuda.get_current_stream = lambda: cupy.cuda.Stream.null
unowned = cupy.cuda.UnownedMemory
cupy.cuda.UnownedMemory = lambda ptr, size, owner, device_id=0: unowned(ptr, size, owner, 0)
for options in {}, {"pool_allocator": True}, {"pool_allocator": True, "maximum_pool_size": 8 * MiB}:
    rmm.reinitialize(**options)
    hook.rmm_cupy_allocator(MiB)
print(live("cupy") // MiB, live("rmm") // MiB)
"""
    assert cli.workers("dgx-1", PRELUDE + code, "--workers", "1").stdout == "2 1\n"


def test_without_a_bridge_the_guard_serves_rmms_own_resource(cli, tmp_path):
    # It plays librmm.so, whose own calls need CUDA's runtime.
    source = """
int cuMemAlloc_v2(void*, unsigned long);
int take(void) { void* address; return cuMemAlloc_v2(&address, 1 << 20); }
"""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "librmm_stand_in.so"]
    subprocess.run(command, input=source, text=True, check=True)
    code = f"""
assert type(mr.get_current_device_resource()) is mr.CudaMemoryResource
driver, context = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL), ctypes.c_void_p()
driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxSetCurrent(context)
assert ctypes.CDLL({str(command[-1])!r}).take() == 0 and live() == MiB
"""
    env = {"CXX": "false", "MOORAGE_CACHE_DIR": tmp_path / "cache"}
    done = cli.workers("dgx-1", PRELUDE + code, "--workers", "1", env=env)
    assert "rmm keeps its own resources, on top of the pool" in done.stderr
