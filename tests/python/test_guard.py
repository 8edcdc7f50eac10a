"""The guard's findings in workers: under `moorage run`, and with no supervisor."""

import os
import subprocess

import pytest
from guard_support import DGX_UUIDS, LIBRARIES, SIMULATED_DRIVER, Workshop

OWN = 'int(os.environ["LOCAL_RANK"])'
STRAY = f"""
    import os, gpu
    import eager
    gpu.use({OWN})
    print("worked")
"""
HIDES_ITS_GPU = """
    import os, gpu
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    gpu.use(0)
"""


@pytest.fixture
def shop(cli, tmp_path):
    return Workshop(cli, tmp_path)


def messages(done):
    """What moorage said, apart from its notice that the machine is simulated."""
    lines = done.stderr.splitlines()
    return [line for line in lines if line.startswith("moorage:") and "running on a" not in line]


@pytest.mark.parametrize("nvml", [None, "listed_pid=100123"])
def test_a_stray_context_is_traced_to_its_import_and_reported_once(shop, nvml):
    flags = ["--visible", "all", "--devices", "0,1,2"]
    done = shop.run(shop.python(STRAY), *flags, env={"MOORAGE_SIMULATE_NVML": nvml})
    assert done.stdout.count("worked") == 3
    assert done.stderr.count("stray context") == 1
    for part in [
        f"GPU 0 ({DGX_UUIDS[0]})",
        "(simulated)",
        "main.py:2: import eager",
        "main.py:2 > eager/__init__.py:2 > eager/backend.py:3",
        "library  gpu (gpu/__init__.py:14)",
        "520 MiB",
        "--visible own",
    ]:
        assert part in done.stderr
    assert "rank 0" not in done.stderr
    assert list(shop.state.iterdir()) == []


@pytest.mark.parametrize("visible", ["own", "rotated"])
def test_the_same_program_is_clean_when_its_gpu_comes_first(shop, visible):
    assert messages(shop.run(shop.python(STRAY), "--visible", visible, "--guard", "strict")) == []


def test_strict_refuses_before_memory_is_taken_and_fails_a_program_that_carries_on(shop):
    program = shop.python(f"""
        import os, signal, gpu
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if {OWN} == 1:
            print(gpu.use(0), gpu.use(0), gpu.driver.moorage_sim_calls(b"cuDevicePrimaryCtxRetain"))
    """)
    done = shop.run(program, "--visible", "all", "--guard", "strict", status=1)
    assert "[1] 800 800 0" in done.stdout
    assert done.stderr.count("stray context: rank 1 tried to open") == 1
    assert "main.py:4" in done.stderr


def test_off_says_nothing(shop):
    assert messages(shop.run(shop.python(STRAY), "--visible", "all", "--guard", "off")) == []


@pytest.mark.parametrize(("own_first", "status"), [(True, 0), (False, 1)])
def test_nccl_may_open_a_peer_once_the_worker_is_on_its_own_gpu(shop, own_first, status):
    nccl = shop.compile(
        "libnccl.so.2",
        """
        #include <dlfcn.h>
        int open_peer(int device) {
          int (*retain)(void**, int) = dlsym(dlopen("libcuda.so.1", 2), "cuDevicePrimaryCtxRetain");
          void* context;
          return retain(&context, device);
        }
        """,
    )
    program = shop.python(f"""
        import ctypes, os, gpu
        gpu.use({OWN}) if {own_first} else gpu.count()
        ctypes.CDLL("{nccl}").open_peer(1 - {OWN})
    """)
    done = shop.run(program, "--visible", "all", "--guard", "strict", status=status)
    assert ("library  libnccl.so.2" in done.stderr) != own_first


def test_two_workers_on_one_gpu_fail_the_job_under_warn_without_waiting_for_them(shop):
    done = shop.run(shop.python(HIDES_ITS_GPU + "    import time; time.sleep(100)\n"), status=1)
    assert done.stderr.count("duplicate device: ranks 0 and 1 work on the same GPU, GPU 0") == 1
    assert "main.py:3: gpu.use(0)" in done.stderr
    assert "do not set CUDA_VISIBLE_DEVICES in the program" in done.stderr


def test_workers_that_never_select_their_gpu_are_duplicates(shop):
    program = shop.python("import gpu\ngpu.use(0)\ngpu.allocate(4096)")
    assert "duplicate device" in shop.run(program, "--visible", "all", status=1).stderr


def test_sharing_on_purpose_and_sibling_slices_are_not_duplicates(shop):
    program = shop.python("import gpu\nassert gpu.use(0) == gpu.allocate(4096) == 0")
    assert messages(shop.run(program, "--devices", "3", "--workers-per-gpu", "3")) == []
    sliced = shop.moorage("run", "--share", "none", "--", *program, machine="dgx-a100-mig-mixed")
    assert "guard" not in sliced.stderr
    assert "context" not in sliced.stderr


def test_a_late_change_of_visibility_names_both_lines(shop):
    late = 'import os\nimport curious\nos.environ["CUDA_VISIBLE_DEVICES"] = "7"\n'
    done = shop.run(shop.python(late), "--guard", "strict")
    assert done.stderr.count("ignored setting: ranks 0 and 1") == 1
    assert "main.py:3: os.environ[" in done.stderr
    assert "main.py:2: import curious (in gpu)" in done.stderr
    assert "the change to '7' is ignored: CUDA read it once, as '" in done.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_cuda_in_a_child_is_a_finding_only_if_it_was_forked(shop, method):
    program = shop.python(f"""
        import multiprocessing, gpu
        def work():
            gpu.use(0)
        if __name__ == "__main__":
            gpu.count()
            child = multiprocessing.get_context("{method}").Process(target=work)
            child.start()
            child.join()
    """)
    done = shop.run(program)
    if method == "spawn":
        assert messages(done) == []
        return
    assert done.stderr.count("CUDA after fork") == 1
    for part in ["main.py:3: gpu.use(0)", "main.py:7: child.start()", "main.py:5: gpu.count()"]:
        assert part in done.stderr


def test_a_worker_that_escapes_the_guard_is_unknown(shop):
    done = shop.run(["env", "-u", "LD_PRELOAD", *shop.python(STRAY)], "--visible", "all")
    assert "the guard's answer for ranks 0 and 1 is unknown" in done.stderr


def test_a_worker_that_was_stopped_is_not_blamed_for_lacking_the_guard(cli):
    # Rank 1 stands for one that TERM reaches before the guard has loaded.
    script = '[ "$RANK" = 0 ] && { sleep 0.3; exit 3; }; exec env -u LD_PRELOAD sleep 60'
    done = cli.on("dgx-1", "run", "--workers", 2, "--", "sh", "-c", script, status=3)
    assert "unknown" not in done.stderr


def test_a_program_without_cuda_gets_no_message(shop):
    assert messages(shop.run(["sh", "-c", "true | cat"])) == []


def start_task(shop, rank, program, *flags, **variables):
    """`moorage exec` as one of two tasks of a launcher."""
    task = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    words = ["simulate", "dgx-1", "--", shop.cli.path, "exec", "--share", "none", *flags, "--"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return shop.cli.start(*words, *program, env=shop.env | task | variables, text=True, **pipes)


@pytest.mark.parametrize(("guard", "status"), [("warn", 0), ("strict", 1)])
def test_a_worker_with_no_supervisor_reports_for_itself(shop, guard, status):
    with start_task(shop, 1, shop.python(STRAY), "--visible", "all", "--guard", guard) as task:
        output, errors = task.communicate()
    assert (task.returncode, output) == (status, "worked\n")
    assert errors.count("moorage: stray context: rank 1") == 1
    assert "main.py:2: import eager" in errors


@pytest.mark.parametrize(("second_job", "status"), [("a", 1), ("b", 0)])
def test_workers_with_no_supervisor_are_duplicates_within_one_job(shop, second_job, status):
    program = shop.python(HIDES_ITS_GPU + "    print(flush=True); import sys; sys.stdin.read()\n")
    with start_task(shop, 0, program, MOORAGE_JOB="a") as first:
        first.stdout.readline()
        with start_task(shop, 1, program, MOORAGE_JOB=second_job) as second:
            errors = second.communicate()[1]
    assert second.returncode == status
    assert ("duplicate device: ranks 0 and 1" in errors) == bool(status)


def test_a_state_directory_that_others_can_write_is_not_used(shop):
    shop.state.mkdir()
    os.chmod(shop.state, 0o777)
    with start_task(shop, 0, shop.python(STRAY)) as task:
        errors = task.communicate()[1]
    assert task.returncode == 0
    assert "whether rank 0 shares its GPU is unknown" in errors
    done = shop.run(shop.python(HIDES_ITS_GPU), env={"TMPDIR": shop.folder}, status=1)
    assert "duplicate device" in done.stderr
    assert list(shop.state.iterdir()) == []


def test_the_pool_yields_to_an_outside_library_and_then_names_it(shop):
    blas = shop.compile(
        "libcublas.so.13",
        """
        int take(long mebibytes) {
          long address;
          return cuMemAlloc_v2(&address, mebibytes << 20);
        }
        """,
        SIMULATED_DRIVER,
    )
    program = shop.python(f"""
        import ctypes, gpu, moorage
        gpu.use(0)
        gpu.driver.moorage_sim_set_capacity(0, ctypes.c_uint64(1000 << 20))
        moorage.Buffer(700 << 20)
        print(ctypes.CDLL("{blas}").take(700), moorage.stats()["outside"])
        try:
            moorage.Buffer(700 << 20)
        except MemoryError as error:
            print(error)
    """)
    env = {"PYTHONPATH": f"{shop.env['PYTHONPATH']}:{LIBRARIES.parent.parent}"}
    first, *message = shop.run(program, "--devices", "0", env=env).stdout.splitlines()
    assert first == f"0 {{'libcublas.so.13': {700 << 20}}}"
    assert "libcublas.so.13" in " ".join(message)
    unguarded = shop.run(program, "--devices", "0", "--guard", "off", env=env)
    assert unguarded.stdout == "2 {}\n"
