"""`moorage cdi`, with bubblewrap for an engine and this system's root for an image."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import moorage
import pytest
from commons_support import ANN, BOB, CAT, as_user
from container_support import container
from neighbour_support import MiB
from waiting import eventually

PROGRAMS = Path(__file__).resolve().parents[1] / "programs"
SIMULATOR = Path(moorage.__path__[0], "lib/simulator")
BARE_CONTAINER = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]


@pytest.fixture(scope="module", autouse=True)
def _namespaces():
    done = subprocess.run(BARE_CONTAINER, capture_output=True, text=True)
    if done.returncode != 0:
        pytest.skip(f"this system refuses namespaces: {done.stderr}")


@pytest.fixture
def cdi(gpu):
    return json.loads(gpu.command("cdi").stdout)


def run(cdi, *words, status=0, **options):
    done = subprocess.run([*container(cdi, **options), *words], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def compiled(folder, name, code, *flags):
    (folder / "source.c").write_text(code)
    subprocess.run(["cc", folder / "source.c", "-o", folder / name, *flags], check=True)
    return folder / name


@pytest.mark.parametrize("memory", ["overflow", "paged"])
def test_two_containers_and_the_host_take_turns_and_top_names_them(gpu, cdi, tmp_path, memory):
    code = (PROGRAMS / "holds_blocks.c").read_text()
    program = compiled(tmp_path, "server", code, "-O1", SIMULATOR / "libcuda.so.1")
    server = [program, "40", "64"]
    env = {
        "MOORAGE_OPTIONS": f"--memory {memory} --headroom 0",
        "MOORAGE_SIMULATE": "wsl2",
        "MOORAGE_SIMULATE_SHARED": tmp_path,
        "LD_LIBRARY_PATH": SIMULATOR,
    }
    shared = ["--bind", tmp_path, tmp_path]
    commands = {
        job: container(cdi, env=env | {"MOORAGE_JOB": job}, extra=shared)
        for job in ("chat", "speech")
    }
    commands["host"] = [gpu.cli.path, "wrap", "--"]
    outside = gpu.cli.environment(gpu.env | env | {"MOORAGE_JOB": "host"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def workers():
        return {
            one["job"]: one for one in json.loads(gpu.command("top", "--json").stdout)["workers"]
        }

    def held():
        """A worker is listed a moment before its pool's first figures."""
        pools = {job: one["pool"] for job, one in workers().items()}
        return {job: pool["held_bytes"] // MiB for job, pool in pools.items() if pool}

    with contextlib.ExitStack() as stack:
        servers = {}
        for job, words in commands.items():
            servers[job] = stack.enter_context(
                subprocess.Popen([*words, *server], env=outside, **pipes)
            )
            stack.callback(servers[job].kill)
            assert servers[job].stdout.readline() == "40 MiB are right\n"

        def has_the_gpu(job):
            print(file=servers[job].stdin, flush=True)
            assert servers[job].stdout.readline() == "40 MiB are right\n"
            now = held()
            return now.keys() == servers.keys() and now[job] >= 40 and sum(now.values()) <= 64

        for job in "chat", "speech", "host", "chat":
            eventually(lambda job=job: has_the_gpu(job))
        for one in workers().values():
            assert one["command"] == f"{program} 40 64"
            assert Path(f"/proc/{one['pid']}/exe").resolve() == program
        gpu.command("sleep", "chat")
        assert held()["chat"] == 0
        eventually(lambda: has_the_gpu("chat"))


def test_containers_of_two_users_and_a_third_on_the_host_take_turns_in_a_commons(lab):
    """In both containers the user is 1000, and all other users look like one."""
    if lab.run_as(ANN, *BARE_CONTAINER, status=None).returncode != 0:
        pytest.skip("this system gives namespaces only to root")
    cdi = json.loads(lab.command("cdi", "--commons", lab.commons).stdout)
    code = (PROGRAMS / "holds_blocks.c").read_text()
    program = compiled(lab.folder, "server", code, "-O1", SIMULATOR / "libcuda.so.1")
    program.chmod(0o755)
    env = {
        "MOORAGE_OPTIONS": f"--memory overflow --headroom 0 --commons '{lab.commons}'",
        "MOORAGE_SIMULATE": "wsl2",
        "MOORAGE_SIMULATE_SHARED": lab.device,
        "LD_LIBRARY_PATH": SIMULATOR,
    }
    inside = container(cdi, env=env, extra=["--bind", lab.device, lab.device, "--uid", 1000])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "umask": 0}
    with contextlib.ExitStack() as stack:
        servers = {}
        for user, words in (ANN, inside), (BOB, inside), (CAT, [lab.cli.path, "wrap", "--"]):
            words = [*as_user(user, lab.cli), *words, program, "40", "64"]
            outside = lab.cli.environment(lab.env_of(user) | env)
            servers[user] = stack.enter_context(subprocess.Popen(words, env=outside, **pipes))
            assert servers[user].stdout.readline() == "40 MiB are right\n"

        def has_the_gpu(user):
            print(file=servers[user].stdin, flush=True)
            assert servers[user].stdout.readline() == "40 MiB are right\n"
            return lab.held_by(user) >= 40 and sum(map(lab.held_by, servers)) <= 64

        for user in ANN, BOB, CAT, ANN:
            eventually(lambda user=user: has_the_gpu(user))
        seen = json.loads(lab.command("top", "--json", "--commons", lab.commons).stdout)["members"]
        assert [Path(f"/proc/{one['pid']}/exe").resolve() for one in seen] == [program] * 3


def test_the_images_own_preload_and_python_path_go_on_working(cdi, tmp_path):
    preload = compiled(tmp_path, "own.so", "int own(void) { return 7; }", "-shared", "-fPIC")
    (tmp_path / "sitecustomize.py").write_text("VALUE = 8")
    code = (
        "import ctypes, os, sitecustomize, sys; everything = ctypes.CDLL(None);"
        "print(everything.own(), sitecustomize.VALUE, hasattr(everything, 'moorage_guard_link'),"
        "os.environ['MOORAGE_POOL_LIMIT'], 'LD_AUDIT' in os.environ, os.getpid(), sys.executable)"
    )
    env = {"LD_PRELOAD": preload, "PYTHONPATH": tmp_path, "MOORAGE_OPTIONS": "--pool-limit 4MiB"}
    done = run(cdi, sys.executable, "-c", code, env=env)
    assert done.stdout.split() == ["7", "8", "True", str(4 * MiB), "False", "1", sys.executable]


@pytest.mark.parametrize("options", ["", "--guard strict"])
def test_a_program_keeps_its_name_its_words_and_its_status(cdi, options):
    script = "tr '\\0' '|' </proc/$$/cmdline; cat /proc/$$/comm; exit 3"
    words = ["sh", "-c", script, "", "--", "--help"]
    done = run(cdi, *words, env={"MOORAGE_OPTIONS": options}, status=3)
    assert (done.stdout, done.stderr) == ("|".join([*words, "sh\n"]), "")


def test_a_script_gets_its_words_once(cdi, tmp_path):
    script = tmp_path / "entry"
    script.write_text('#!/bin/sh -e\necho "$0" "$@" $MOORAGE_GUARD; cat /proc/$$/comm')
    script.chmod(0o755)
    assert run(cdi, script, script, "b").stdout == f"{script} {script} b warn\nentry\n"


def test_a_static_init_hands_it_on_and_no_constructor_runs_twice(cdi, tmp_path):
    code = "#include <unistd.h>\nint main(int n, char** w) { return execv(w[1], w + 1); }"
    init = compiled(tmp_path, "init", code, "-static")
    code = '#include <unistd.h>\n__attribute__((constructor)) void f() { write(1, "once ", 5); }'
    library = compiled(tmp_path, "noisy.so", code, "-shared", "-fPIC")
    code = '#include <stdio.h>\n#include <stdlib.h>\nint main() { puts(getenv("MOORAGE_GUARD")); }'
    program = compiled(tmp_path, "program", code, "-Wl,--no-as-needed", library)
    assert run(cdi, init, program).stdout == "once warn\n"


def test_bad_options_stop_the_container(cdi):
    done = run(cdi, "echo", "ran", env={"MOORAGE_OPTIONS": "--memory pagd"}, status=2)
    assert done.stdout == "" and "pagd" in done.stderr and "MOORAGE_OPTIONS" in done.stderr


def test_where_moorage_cannot_start_the_image_runs_without_it(cdi):
    broken = ["--ro-bind", "/bin/false", "/run/moorage/bin/moorage"]
    done = run(cdi, "sh", "-c", "/bin/echo ran $LD_PRELOAD", extra=broken)
    assert done.stdout == "ran\n" and done.stderr.count("runs without moorage") == 1


def test_it_refuses_a_state_directory_that_others_can_enter(cli, tmp_path):
    tmp_path.chmod(0o755)
    done = cli("cdi", env={"MOORAGE_STATE_DIR": tmp_path}, status=1)
    assert done.stdout == "" and "not a directory private" in done.stderr
