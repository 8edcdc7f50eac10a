"""`moorage doctor`, with a command and without."""

import json
import signal
import subprocess
import sys

import pytest
from guard_support import DGX_UUIDS, Workshop, kinds, place


@pytest.fixture
def shop(cli, tmp_path):
    return Workshop(cli, tmp_path)


def launcher(top, work, method="spawn", before_each="pass"):
    """A program that starts two workers of its own. `top` is line 2 and `work` is line 4."""
    return f"""
        import multiprocessing, os, gpu
        {top}
        def work(index, together):
            {work}
            together.wait()
        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            together = context.Barrier(2)
            workers = [context.Process(target=work, args=(index, together)) for index in (1, 2)]
            for index, worker in enumerate(workers, 1):
                {before_each}
                worker.start()
            for worker in workers:
                worker.join()
    """


def test_it_says_who_started_cuda_where(shop):
    done = shop.moorage("doctor", "--", *shop.python("import curious\nimport eager\nprint('out')"))
    assert done.stdout == "out\n"
    report = done.stderr
    assert "on a simulated machine; 1 process called CUDA" in report
    assert report.index("started CUDA") < report.index("main.py:1: import curious")
    assert report.index(f"on GPU 0 ({DGX_UUIDS[0]})") < report.index("main.py:2: import eager")
    assert report.endswith("verdict: clean\n")


def test_one_import_puts_every_worker_on_gpu_0(shop):
    work = 'os.environ["CUDA_VISIBLE_DEVICES"] = str(index); gpu.use(0)'
    report = shop.doctor(shop.python(launcher("import curious", work)), status=1)
    assert kinds(report) == ["late_visibility", "shared_device"]
    assert [len(finding["pids"]) for finding in report["findings"]] == [2, 2]
    assert place(report["findings"][0]["site"]) == ("main.py", 4)
    assert {place(process["started"]) for process in report["processes"]} == {("main.py", 2)}
    assert shop.doctor(shop.python(launcher("", work)))["verdict"] == "clean"


def test_a_context_is_stray_if_another_worker_works_there(shop):
    work = "gpu.use(index - 1)"
    report = shop.doctor(shop.python(launcher("import eager", work)), status=1)
    assert kinds(report) == ["stray_context"]
    assert place(report["findings"][0]["site"]) == ("main.py", 2)
    assert report["findings"][0]["devices"] == [DGX_UUIDS[0]]
    assert shop.doctor(shop.python(launcher("", work, "fork")))["verdict"] == "clean"


def test_sharing_can_be_declared(shop):
    program = shop.python(launcher("", "gpu.use(0)"))
    assert kinds(shop.doctor(program, status=1)) == ["shared_device"]
    assert kinds(shop.doctor(program, "--workers-per-gpu", "2")) == []


def test_a_variable_set_for_a_child_is_not_ignored(shop):
    top = 'if __name__ == "__main__": gpu.count()'
    for_child = 'os.environ["CUDA_VISIBLE_DEVICES"] = str(index)'
    assert kinds(shop.doctor(shop.python(launcher(top, "gpu.use(0)", "spawn", for_child)))) == []


def test_one_program_on_many_gpus_and_programs_in_turn_are_clean(shop):
    python, script = shop.python("import gpu\nfor ordinal in range(4): gpu.use(ordinal)")
    report = shop.doctor(["sh", "-c", '"$0" "$1"; "$0" "$1"; true', python, script])
    assert report["verdict"] == "clean"
    assert [len(process["contexts"]) for process in report["processes"]] == [4, 4]


def test_forking_after_cuda_started_matters_only_if_the_child_uses_it(shop):
    report = shop.doctor(shop.python(launcher("import curious", "gpu.use(0)", "fork")), status=1)
    assert kinds(report) == ["use_after_fork"]
    assert shop.doctor(shop.python(launcher("import eager", "pass", "fork")))["verdict"] == "clean"


def test_it_sees_through_moorage_run(shop):
    run = [shop.cli.path, "run", "--share", "none", "--devices", "4,5", "--visible", "all", "--"]
    report = shop.doctor([*run, *shop.python("import eager")], status=1)
    assert kinds(report) == ["stray_context"]
    assert report["unknown"] == []


@pytest.mark.parametrize(
    "escape",
    [
        "subprocess.run([sys.executable, '-c', ''], env={})",
        "os.waitpid(os.posix_spawn('/bin/true', ['true'], {}), 0)",
        "del os.environ['LD_PRELOAD']; os.system('true')",
        "os.execve('/bin/true', ['true'], {})",
    ],
)
def test_a_descendant_without_the_guard_makes_the_verdict_unknown(shop, escape):
    report = shop.doctor(shop.python(f"import os, subprocess, sys\n{escape}"))
    assert report["verdict"] == "unknown"
    assert "ran without the guard" in report["unknown"][0]


def test_a_static_program_is_unknown_and_never_called_clean(shop):
    done = shop.moorage("doctor", "--", shop.compile("static", "int main() {}", "-static"))
    assert "verdict: unknown" in done.stderr
    assert "clean" not in done.stderr


def test_a_driver_reached_behind_the_guards_back_is_unknown(shop):
    program = shop.python("""
        import ctypes
        libc = ctypes.CDLL("libc.so.6")
        libc.dlsym.restype = ctypes.c_void_p
        driver = ctypes.c_void_p(ctypes.CDLL("libcuda.so.1")._handle)
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(libc.dlsym(driver, b"cuInit"))(0)
    """)
    assert "by a route that the guard does not see" in shop.doctor(program)["unknown"][0]


def test_looking_for_a_library_or_a_missing_program_is_clean(shop):
    program = shop.python("""
        import contextlib, ctypes.util, subprocess
        assert ctypes.util.find_library("c")
        with contextlib.suppress(OSError):
            subprocess.run(["no-such-program"])
    """)
    assert shop.doctor(program)["verdict"] == "clean"


def test_the_command_keeps_its_environment_input_and_status(shop):
    show = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    plain = json.loads(shop.cli("simulate", "dgx-1", "--", *show, env=shop.env).stdout)
    watched = json.loads(shop.moorage("doctor", "--", *show).stdout)
    changed = {name for name, _ in plain.items() ^ watched.items()}
    assert changed == {"LD_PRELOAD", "MOORAGE_DOCTOR_STATUS"}
    done = shop.moorage("doctor", "--", "sh", "-c", "cat; exit 7", input="text", status=7)
    assert done.stdout == "text"
    assert "no-such-program" in shop.moorage("doctor", "--", "no-such-program", status=127).stderr
    assert "'0'" in shop.moorage("doctor", "--workers-per-gpu", "0", "true", status=2).stderr


def test_a_signal_stops_the_command_and_the_report_still_comes(shop):
    program = shop.python("import eager, time\nprint(flush=True)\ntime.sleep(100)")
    words = ["simulate", "dgx-1", "--", shop.cli.path, "doctor", "--", *program]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with shop.cli.start(*words, env=shop.env, **pipes) as doctor:
        doctor.stdout.readline()
        doctor.terminate()
        assert "main.py:1: import eager" in doctor.communicate()[1]
    assert doctor.returncode == 128 + signal.SIGTERM


def test_source_text_cannot_steer_the_terminal(shop):
    program = shop.python("\ufeffimport eager  # \x1b[2J\r\n", name="größe 名\n𝄞.py")
    report = shop.moorage("doctor", "--", *program).stderr
    assert "größe 名\\x0a𝄞.py:1: import eager  # \\x1b[2J\n" in report
    assert "\x1b" not in report


def checks(shop, topic, **options):
    found = json.loads(shop.moorage("doctor", "--json", **options).stdout)["checks"]
    return [(check["level"], check["text"]) for check in found if check["topic"] == topic]


def test_a_healthy_machine_has_no_problems(shop):
    report = shop.moorage("doctor").stdout
    assert report.startswith("dgx-1 (simulated)\n")
    for part in ["CUDA 13.5", "GPU 7", "has neither. HMM needs", "PyTorch", "no problems"]:
        assert part in report
    assert "by ATS" in shop.moorage("doctor", machine="dgx-spark-gb10").stdout
    assert "AMD GPUs" in shop.moorage("doctor", machine="frontier-mi250x").stdout


def test_a_holder_in_another_pid_namespace_is_not_given_a_local_name(shop):
    [(level, text)] = checks(shop, "GPU 0", env={"MOORAGE_SIMULATE_NVML": "listed_pid=9000000"})
    assert level == "note"
    assert "held by pid 9000000 (not visible from here)" in text


def test_it_lists_the_workers_that_hold_a_gpu(shop):
    program = shop.python(
        f"import eager, subprocess\nsubprocess.run([{shop.cli.path!r}, 'doctor'])"
    )
    report = shop.run(program, "--devices", "5").stdout
    assert [line.split()[2] for line in report.splitlines() if "moorage's rank 0" in line] == ["5"]


@pytest.mark.parametrize(
    ("name", "value", "level"),
    [
        ("CUDA_VISIBLE_DEVICES", "", "problem"),
        ("CUDA_VISIBLE_DEVICES", "0,9,1", "problem"),
        ("CUDA_VISIBLE_DEVICES", "0,1", "note"),
        ("CUDA_VISIBLE_DEVICE", "1", "problem"),
        ("LD_LIBRARY_PATH", "/usr/local/cuda/lib64/stubs", "problem"),
        ("CUDA_LAUNCH_BLOCKING", "1", "note"),
    ],
)
def test_suspect_variables(shop, name, value, level):
    found = checks(shop, "variables", env={name: value}, status=int(level == "problem"))
    assert found[0][0] == level
    assert name in found[0][1]
