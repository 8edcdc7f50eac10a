"""`moorage top`, on workers however they were started."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import shutil
import signal
import struct
import termios

import pytest
from guard_support import SIMULATED_DRIVER, Workshop
from monitoring_support import MiB, Site, python
from terminal_support import Terminal
from waiting import eventually

HOLD = "kept = take(64), take(32, 'trainer'); stay()"


@pytest.fixture
def site(cli, tmp_path):
    return Site(cli, tmp_path)


def holding(count, live=96 * MiB):
    return lambda workers: (
        [w["pool"] and w["pool"]["live_bytes"] for w in workers] == [live] * count
    )


def test_each_form_shows_each_workers_memory_by_library(site):
    flags = ["--devices", "3,5", "--pool-limit", "1GiB"]
    with site.running("moorage", "run", *flags, "--", *python(HOLD)):
        workers = site.workers(holding(2))
        table, metrics = site.top(), site.top("--prometheus")
    assert [(w["rank"], w["device"]["label"]) for w in workers] == [(0, "3"), (1, "5")]
    assert workers[0]["pool"]["limit_bytes"] == 1024 * MiB
    assert workers[0]["pool"]["libraries"] == {
        "loader": {"live_bytes": 64 * MiB, "peak_bytes": 64 * MiB},
        "trainer": {"live_bytes": 32 * MiB, "peak_bytes": 32 * MiB},
    }

    assert re.search(rf"^ +1 +{workers[1]['pid']} +5 +\S+ +96.0M +96.0M ", table, re.MULTILINE)
    assert re.search(r"trainer +32.0M", table) and f"(simulated) {workers[0]['job']}: " in table
    assert max(map(len, table.splitlines())) == 80 and "\x1b" not in table

    samples = [line for line in metrics.splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r'moorage_\w+\{(\w+="[^"]*",?)+\} [\d.]+', line) for line in samples)
    assert len({line.rpartition(" ")[0] for line in samples}) == len(samples)
    assert re.search(rf'live_bytes\{{.*gpu="5".*library="trainer"\}} {32 * MiB}\n', metrics)


@pytest.mark.parametrize(
    ("launcher", "first"),
    [
        (["moorage", "exec", "--devices", "6", "--"], ""),
        (["moorage", "run", "--devices", "6", "--guard", "off", "--"], ""),
        ([], "moorage.attach(6)\n"),
        # A pool that has not started CUDA may be used by a child, which has no copy of the thread.
        ([], "moorage.attach(6); moorage.stats()\nif os.fork(): os.wait(); sys.exit()\n"),
    ],
)
def test_workers_are_shown_however_they_were_placed(site, launcher, first):
    with site.running(*launcher, *python(first + HOLD)):
        assert site.workers(holding(1))[0]["device"]["label"] == "6"
    assert json.loads(site.top("--json")) == {"workers": [], "findings": []}
    assert not list((site.state / "pools").iterdir())


def test_overflow_outside_memory_and_findings_are_shown(site):
    code = """
del os.environ["CUDA_VISIBLE_DEVICES"]
kept = take(96)
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
for ordinal in (1, 0):
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
cuda.cuCtxSetCurrent(context)
cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(8 * MiB))
stay()
"""
    flags = ["--workers", "1", "--memory", "overflow", "--pool-limit", "64MiB"]
    with site.running("moorage", "run", *flags, "--", *python(code)):
        pool = site.workers(lambda all: all and (all[0]["pool"] or {}).get("outside"))[0]["pool"]
        table, metrics = site.top(), site.top("--prometheus")
    assert sum(pool["outside"].values()) == 8 * MiB
    assert pool["host_bytes"] >= 32 * MiB and pool["held_bytes"] <= 64 * MiB
    assert table.startswith("stray context: rank 0 opened a context on GPU 1")
    assert 'moorage_findings{kind="stray_context"} 1' in metrics


def test_a_stopped_worker_is_read_and_a_killed_one_is_cleared(site):
    with site.running(*python(HOLD)) as worker:
        site.workers(holding(1))
        worker.send_signal(signal.SIGSTOP)
        assert "loader" in site.top()
        worker.kill()
    left = list((site.state / "pools").iterdir())
    assert left and "None of your workers" in site.top()
    for path in left:
        os.utime(path, (0, 0))
    site.top()
    assert not any(path.exists() for path in left)


def test_a_state_directory_open_to_others_is_refused_and_the_worker_goes_on(site):
    site.state.mkdir()
    site.state.chmod(0o777)
    site.cli.python("dgx-1", python("kept = take(1); time.sleep(0.7)")[-1], env=site.env)
    assert not list(site.state.iterdir())
    assert "not a directory private" in site.cli("top", env=site.env, status=1).stderr


def test_the_publishing_thread_takes_no_signal(site):
    site.run("""
kept = take(1)
def threads():
    return [open(f"/proc/self/task/{task}/status").read() for task in os.listdir("/proc/self/task")]
while not (ours := [status for status in threads() if "moorage-status" in status]):
    time.sleep(0.02)
blocked = int(ours[0].split("SigBlk:")[1].split()[0], 16)
assert all(blocked >> number - 1 & 1 for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1))
""")


@pytest.mark.parametrize(("no_color", "stop"), [(None, "q"), ("1", signal.SIGTERM)])
def test_a_terminal_is_redrawn_and_given_back(site, no_color, stop):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    before, seen = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return text in seen

    env = site.env | {"TERM": "xterm", "NO_COLOR": no_color}
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, ours)
        stack.callback(os.close, theirs)
        top = stack.enter_context(site.cli.start("top", env=env, stdin=theirs, stdout=theirs))
        stack.callback(top.kill)
        eventually(lambda: shows(b"None of your workers"))
        # The command line, which is shown, tries to set the window's title.
        with site.running(*python(HOLD)[:1], "-X\x1b]0;x\x07", *python(HOLD)[1:]):
            eventually(lambda: shows(b"trainer"))
        os.write(ours, b"q") if stop == "q" else top.send_signal(stop)
        assert top.wait(60) == (0 if stop == "q" else 128 + stop)
        eventually(lambda: shows(b"\x1b[?1049l"))
        assert termios.tcgetattr(theirs) == before
    assert b"\x1b]" not in seen
    assert (b"\x1b[0m" in seen) == (no_color is None)


def test_each_gpu_is_shown_with_its_use_and_other_processes(site, tmp_path):
    (tmp_path / "used").write_text(str(10 << 30))
    nvml = f"used_bytes_file={tmp_path}/used,utilisation=87,listed_pid=4100123"

    def top(*flags, machine="dgx-1"):
        env = site.env | {"MOORAGE_SIMULATE_NVML": nvml}
        return site.cli.on(machine, "top", *flags, env=env).stdout

    assert re.search(
        r"^7 +Tesla \S+ +87% +10.0G +21.7G +31.7G +4100123 10.0G \?$", top(), re.MULTILINE
    )
    gpu = json.loads(top("--json"))["gpus"][7]
    assert (gpu["utilisation"], gpu["total_bytes"] - gpu["free_bytes"]) == (87, 10 << 30)
    assert gpu["other_processes"] == [
        {"pid": 4100123, "name": None, "user": None, "bytes": 10 << 30}
    ]
    assert re.search(r'gpu_utilisation_percent\{gpu="7".*\} 87', top("--prometheus"))
    assert re.search(r"^7:1 +MIG \S+ +- ", top(machine="dgx-a100-mig-mixed"), re.MULTILINE)
    assert re.search(r"^0 .* - +- +- +\S+G +unknown$", top(machine="mi300x-8gpu"), re.MULTILINE)


def test_eight_workers_fit_a_real_terminal_and_their_details_scroll(site, tmp_path):
    top = [site.cli.path, "simulate", "dgx-1", "--", "moorage", "top"]
    with site.running("moorage", "run", "--pool-limit", "128MiB", "--", *python(HOLD)):
        site.workers(holding(8))
        with Terminal(site.cli, tmp_path, top, env=site.env) as terminal:
            screen = terminal.wait_for("d show details$")
            assert len(re.findall(r"^\d +Tesla", screen, re.MULTILINE)) == 8
            ranks = re.findall(r"^ +(\d) .* loader 64.0M 96.0M .* 128M +75% ", screen, re.MULTILINE)
            assert ranks == list("01234567")

            terminal.type("d")
            assert "trainer" in terminal.wait_for("lines 1-23 of 36")
            terminal.type("Down", "Down", "Up")
            terminal.wait_for("lines 2-24 ")
            terminal.type("PageDown")
            screen = terminal.wait_for("lines 14-36 ")
            assert screen.startswith("RANK") and re.search(r"^ +7 +\d+ 7 ", screen, re.MULTILINE)
            terminal.type("Home")
            terminal.wait_for("lines 1-23 ")


@pytest.mark.parametrize(
    ("flags", "env"), [(["--once"], {}), ([], {"TERM": "xterm-color", "JPY_PARENT_PID": 1})]
)
def test_a_terminal_gets_one_table_if_asked_or_in_a_notebook(site, flags, env):
    code = "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]))"
    env = site.env | {"TERM": "xterm"} | env
    shown = site.cli.python("wsl2", code, "moorage", "top", *flags, env=env, input="").stdout
    assert shown.count("None of your workers") == 1 and "\x1b" not in shown


def test_native_libraries_with_awkward_names_give_the_usual_error_and_one_series(site, tmp_path):
    shop = Workshop(site.cli, tmp_path)
    source = "int take(long size) { long address; return cuMemAlloc_v2(&address, size << 20); }"
    built = shop.compile("libtake.so", source, SIMULATED_DRIVER)
    long = "lib" + "x" * 60
    for name in ("libcaf\udce9.so", f"{long}1.so", f"{long}2.so"):
        shutil.copy(built, tmp_path / f"{name}.1")
    code = f"""
import glob
kept = take(1)
for path in glob.glob("{tmp_path}/*.so.1"):
    assert ctypes.CDLL(path).take(ctypes.c_long(8)) == 0
try:
    take(100)
except MemoryError as error:
    assert r"libcaf\\xe9.so.1 8.00 MiB" in str(error) and "{long} 16.00 MiB" in str(error)
    assert moorage.stats()["outside"]["{long}"] == 16 * MiB
stay()
"""
    flags = ["--workers", "1", "--pool-limit", "64MiB"]
    with site.running("moorage", "run", *flags, "--", *python(code)) as job:
        site.workers(lambda all: all and (all[0]["pool"] or {}).get("failures"))
        metrics = site.top("--prometheus")
    assert job.returncode == 0
    assert re.findall(rf'library="{long}"\}} (\d+)', metrics) == [str(16 * MiB)]
