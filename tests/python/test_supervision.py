"""Signals, failures, restarts, clean-up and output, with real processes."""

import contextlib
import fcntl
import os
import pty
import re
import resource
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
from waiting import eventually

# Leaves its session, outlives its parent and ignores TERM.
STUBBORN = """setsid -f sh -c 'trap "" TERM INT HUP; echo stray $$; exec sleep 600'"""
# A shell that can take signals while it waits.
IDLE = "echo ready $$; while :; do sleep 600 & wait; done"


def shell(script, *flags, workers=2):
    return ["run", "--workers", workers, *flags, "--", "sh", "-c", script]


def state(pid):
    """The kernel's letter for a process, or None if it has ended."""
    try:
        letter = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0]
    except OSError:
        return None
    return None if letter in "ZX" else letter


def read_pids(job, count):
    return [int(job.stdout.readline().split()[-1]) for _ in range(count)]


@pytest.fixture
def start(cli):
    """Start `moorage WORDS...` on a simulated DGX-1, in a session of its own."""
    with contextlib.ExitStack() as stack:

        def start(words, **options):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            words = ["simulate", "dgx-1", "--", cli.path, *words]
            job = stack.enter_context(cli.start(*words, start_new_session=True, **pipes | options))
            stack.callback(job.kill)
            return job

        yield start


class Terminal:
    def __init__(self, start, words):
        self.master, slave = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
        self.job = start(words, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0), **streams)
        os.close(slave)
        self.screen = ""

    def expect(self, text):
        while text not in self.screen:
            self.screen += os.read(self.master, 4096).decode()

    def type(self, keys):
        os.write(self.master, keys.encode())

    def finish(self):
        status = self.job.wait()
        os.close(self.master)
        return status


def test_one_failure_stops_the_group_and_is_named_with_its_last_lines(cli):
    script = 'if [ $RANK = 1 ]; then seq 20; echo "no such file" >&2; exit 5; fi; sleep 600'
    done = cli.on("dgx-1", *shell(script, workers=3), status=5)
    summary = done.stderr[done.stderr.index("moorage: rank") :].splitlines()
    assert (
        summary[0] == "moorage: rank 1 (simulated GPU 1) exited with status 5; its last output was:"
    )
    assert len(summary) == 11
    assert {"    20", "    no such file"} <= set(summary)


def test_statuses_are_a_shells(cli, tmp_path):
    assert "signal 9" in cli.on("dgx-1", *shell("kill -KILL $$"), status=137).stderr
    missing = cli.on("dgx-1", "run", "--", "no-such-program", status=127)
    assert missing.stderr.count("no-such-program") == 1
    script = tmp_path / "train.py"
    script.write_text("#!/no/such/interpreter\n")
    assert "put `python` before it" in cli.on("dgx-1", "run", "--", script, status=126).stderr
    script.chmod(0o755)
    assert "interpreter" in cli.on("dgx-1", "run", "--", script, status=127).stderr


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "QUIT"])
def test_a_stop_signal_reaches_every_worker_and_rules_out_a_restart(start, name):
    number = getattr(signal, f"SIG{name}")
    words = shell(f"trap 'echo caught; exit 9' {name}; {IDLE}", "--grace", 1, "--max-restarts", 3)
    job = start(words, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    read_pids(job, 2)
    job.send_signal(number)
    out, err = job.communicate()
    assert (sorted(out.splitlines()), job.returncode) == (["[0] caught", "[1] caught"], 9)
    assert f"stopped by signal {int(number)}" in err


def test_user_signals_are_passed_on_and_ignored_ones_stay_ignored(start):
    words = shell(f"trap 'echo saved' USR1; trap 'exit 0' USR2; {IDLE}", "--grace", 1, workers=1)
    job = start(words, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    read_pids(job, 1)
    job.send_signal(signal.SIGHUP)
    job.send_signal(signal.SIGUSR1)
    assert job.stdout.readline() == "saved\n"
    job.send_signal(signal.SIGUSR2)
    assert job.wait() == 0


def test_suspending_the_launcher_suspends_the_workers(start):
    job = start(shell("echo $$; exec sleep 600"))
    pids = [job.pid, *read_pids(job, 2)]
    job.send_signal(signal.SIGTSTP)
    eventually(lambda: [state(pid) for pid in pids] == ["T"] * 3, seconds=30)
    job.send_signal(signal.SIGCONT)
    eventually(lambda: [state(pid) for pid in pids] == ["S"] * 3, seconds=30)


def test_term_becomes_kill_after_the_grace(start):
    job = start(shell(f"trap '' TERM; {IDLE}", "--grace", 0.3))
    read_pids(job, 2)
    began = time.monotonic()
    job.terminate()
    assert job.wait() == 137
    assert time.monotonic() - began >= 0.3


@pytest.mark.parametrize("ending", ["success", "failure", "term", "kill", "kill-group"])
def test_no_descendant_outlives_the_job(start, ending):
    script = f"trap 'exit 0' USR1; trap 'exit 4' USR2; {STUBBORN}; {IDLE}"
    job = start(shell(script, "--grace", 0.2))
    pids = read_pids(job, 4)
    assert all(map(state, pids))
    if ending == "kill-group":
        os.killpg(job.pid, signal.SIGKILL)
    else:
        names = {"success": "SIGUSR1", "failure": "SIGUSR2", "term": "SIGTERM", "kill": "SIGKILL"}
        job.send_signal(getattr(signal, names[ending]))
    assert job.wait() == {"success": 0, "failure": 4, "term": 143}.get(ending, -9)
    if ending.startswith("kill"):
        eventually(lambda: not any(map(state, pids)), seconds=30)
    assert not any(map(state, pids))


def test_a_filter_that_a_worker_leaves_running_may_finish(cli):
    done = cli.on(
        "dgx-1", "run", "--workers", 1, "--", "bash", "-c", "exec > >(sort); echo b; echo a"
    )
    assert done.stdout == "a\nb\n"


def test_workers_do_not_outlive_their_keeper(start):
    job = start(shell("echo $PPID; echo $$; exec sleep 600", workers=1))
    keeper, worker = read_pids(job, 2)
    os.kill(keeper, signal.SIGKILL)
    assert job.wait() == 1
    eventually(lambda: not state(worker), seconds=30)


def test_a_child_that_the_launcher_inherited_is_left_alone(cli):
    script = f"sleep 600 >&- 2>&- & echo $!; exec '{cli.path}' run --grace 0 -- false"
    bystander = int(cli("simulate", "dgx-1", "--", "sh", "-c", script, status=1).stdout)
    assert state(bystander)
    os.kill(bystander, signal.SIGKILL)


def test_the_launcher_sleeps_while_nothing_happens(start):
    job = start(shell("echo $$; exec sleep 600"))
    read_pids(job, 2)

    def wakes():
        status = Path(f"/proc/{job.pid}/status").read_text()
        return sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", status)))

    eventually(lambda: state(job.pid) == "S", seconds=30)
    before = wakes()
    time.sleep(1.1)
    assert wakes() - before <= 1


def test_restarts_are_bounded_and_back_off(cli):
    script = "echo attempt $TORCHELASTIC_RESTART_COUNT; exit 3"
    done = cli.on("dgx-1", *shell(script, "--max-restarts", 2, workers=1), status=3)
    assert done.stdout.splitlines() == ["attempt 0", "attempt 1", "attempt 2"]
    assert re.findall(r"restart (\d) of 2 in (\S+) s", done.stderr) == [("1", "0.25"), ("2", "0.5")]


@pytest.mark.parametrize("freed", [True, False])
def test_a_restart_waits_for_the_dead_workers_memory(start, tmp_path, freed):
    used = tmp_path / "used"
    script = (
        f"if [ -e {used} ]; then cat {used}; else echo 30000000000 > {used}; echo held; exit 1; fi"
    )
    flags = ["--max-restarts", 3, "--pool-size", 0.9, "--grace", 60 if freed else 0.3]
    env = {"MOORAGE_SIMULATE_NVML": f"used_bytes_file={used}"}
    job = start(shell(script, *flags, workers=1), env=env)
    assert job.stdout.readline() == "held\n"
    if freed:
        time.sleep(2)
        (tmp_path / "none").write_text("0")
        (tmp_path / "none").replace(used)
    out, err = job.communicate()
    assert (out, job.returncode, err.count(" of 3 in ")) == (("0", 0, 1) if freed else ("", 1, 1))
    assert freed or "need 28.57 GiB of GPU 0 but only 3.80 GiB is free" in err


def test_a_flood_arrives_whole_and_in_order_and_is_logged(cli, start, tmp_path):
    script = "seq 50000; head -c 200000 /dev/zero | tr '\\0' x >&2"
    job = start(shell(script, "--log-dir", tmp_path / "a/b", workers=4), stderr=subprocess.STDOUT)
    lines = job.communicate()[0].splitlines()
    expected = [*map(str, range(1, 50001))]
    for rank in range(4):
        own = [line[4:] for line in lines if line.startswith(f"[{rank}] ")]
        own.remove("x" * 200000)
        assert own == expected
        assert (tmp_path / f"a/b/rank-{rank}.stdout.log").read_text().split() == expected
        assert (tmp_path / f"a/b/rank-{rank}.stderr.log").read_text() == "x" * 200000


def test_a_stalled_reader_holds_the_workers_back_and_loses_nothing(start, tmp_path):
    job = start(shell(f"yes {'y' * 999} | head -n 20000", "--log-dir", tmp_path))
    job.stdout.readline()
    time.sleep(0.5)
    assert sum(log.stat().st_size for log in tmp_path.glob("*.log")) < 2**21
    assert sum(len(line) == 1004 for line in job.stdout) == 39999
    assert job.wait() == 0


def test_a_stalled_reader_does_not_delay_a_signal(start):
    job = start(shell("yes", "--grace", 0.1))
    job.stdout.readline()
    job.terminate()
    assert job.wait(timeout=30) == 143


def test_a_reader_that_leaves_ends_the_job_quietly(start):
    job = start(shell("yes"))
    job.stdout.close()
    assert job.wait() == 141
    assert "rank" not in job.stderr.read()


def test_full_logs_are_reported_once_and_the_output_goes_on(cli, tmp_path):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    done = cli.on("dgx-1", *shell("seq 50000", "--log-dir", tmp_path), preexec_fn=small_files)
    assert len(done.stdout.splitlines()) == 100_000
    assert done.stderr.count("the logs are cut short") == 1


def test_output_to_a_full_disk_fails_the_job(start):
    with open("/dev/full", "w") as full:
        job = start(shell("echo lost"), stdout=full)
    assert "cannot write standard output: No space left" in job.communicate()[1]
    assert job.returncode == 1


def test_only_a_single_worker_reads_standard_input(cli):
    assert cli.on("dgx-1", *shell("cat", workers=1), input="typed").stdout == "typed"
    assert cli.on("dgx-1", *shell("cat"), input="typed").stdout == ""


def test_a_debugger_in_a_single_worker_keeps_the_terminal(start):
    code = "import time; breakpoint()\nprint('wai' + 'ting')\nwhile True: time.sleep(0.01)"
    terminal = Terminal(
        start, ["run", "--workers", 1, "--grace", 0, "--", sys.executable, "-c", code]
    )
    terminal.expect("(Pdb)")
    terminal.type("continue\n")
    terminal.expect("waiting")
    terminal.type("\x03")
    terminal.expect("Program interrupted")
    terminal.type("p 6 * 7000\n")
    terminal.expect("42000")
    terminal.type("import os; os._exit(0)\n")
    assert terminal.finish() == 0


def test_a_terminal_shows_progress_in_place_and_a_second_interrupt_kills(start):
    script = (
        "trap 'echo caught' INT; trap 'printf \"\\r100%%\\n\"' USR1;"
        '[ $RANK = 0 ] && printf "\\r10%%\\r50%%" || { trap "" USR1; echo other; };'
        "while :; do sleep 600 & wait; done"
    )
    terminal = Terminal(start, shell(script, "--grace", 600))
    terminal.expect("[0] 50%")
    terminal.expect("[1] other\r\n")
    terminal.job.send_signal(signal.SIGUSR1)
    terminal.expect("\r\x1b[K[0] 100%\r\n")
    assert "50%\r\n" not in terminal.screen
    terminal.type("\x03")
    terminal.expect("caught")
    terminal.type("\x03")
    assert terminal.finish() == 137
