"""Jobs are found across containers, after a cleaner of /tmp, and from any working directory."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import moorage
import pytest
from neighbour_support import MiB
from waiting import eventually

CONTAINER = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]


def workers(gpu):
    return json.loads(gpu.command("top", "--json").stdout)["workers"]


def run_in(tenant, *words):
    """The status and all the output of a command that is the tenant's child."""
    run = f"__import__('subprocess').run({list(map(str, words))}, capture_output=True, text=True)"
    return tenant(f"[(done := {run}).returncode, done.stdout + done.stderr]")


@pytest.fixture(params=[["--mount-proc"], []], ids=["own-proc", "outer-proc"])
def containers(request, gpu):
    """Two tenants that are each the first process of a PID namespace."""
    inside = [*CONTAINER, *request.param]
    if subprocess.run([*inside, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make a PID namespace")
    del gpu.env["MOORAGE_SIMULATE_SHARED"]  # The simulator tells a GPU's sharers apart by id.
    pair = [gpu.launch(*inside, gpu.cli.path, "wrap", "--") for _ in range(2)]
    for tenant, mib in zip(pair, (4, 8), strict=True):
        tenant(f"take({mib})")
    eventually(lambda: [bool(one["pool"]) for one in workers(gpu)] == [True, True])
    return pair


def test_an_id_means_the_process_of_the_callers_container(gpu, containers):
    own, other = containers
    assert own.pid == other.pid == 1
    for target, mib in (1, 64), ("wrap-1", 32):
        assert run_in(own, gpu.cli.path, "limit", target, f"{mib}MiB")[0] == 0
        assert own.stat("limit_bytes") == mib * MiB != other.stat("limit_bytes")
    # The other container's starter has an id on the host, which means nothing in this one.
    for starter in own.process.pid, other.process.pid:
        assert run_in(own, gpu.cli.path, "sleep", starter)[0] == 1
    seen = json.loads(run_in(own, gpu.cli.path, "top", "--json")[1])["workers"]
    assert {one["pool"]["live_bytes"]: one["pid"] for one in seen} == {4 * MiB: 1, 8 * MiB: None}


def test_the_host_names_a_containers_process_by_its_own_ids(gpu, containers):
    first, second = containers
    seen = sorted(workers(gpu), key=lambda one: one["pool"]["live_bytes"])
    for one, tenant in zip(seen, containers, strict=True):
        assert f"PPid:\t{tenant.process.pid}\n" in Path(f"/proc/{one['pid']}/status").read_text()
    targets = seen[0]["pid"], first.process.pid, seen[0]["job"]
    for target, mib in zip(targets, (64, 48, 32), strict=True):
        assert f"pid {seen[0]['pid']} " in gpu.command("limit", target, f"{mib}MiB").stdout
        assert first.stat("limit_bytes") == mib * MiB != second.stat("limit_bytes")


def test_top_is_current_when_a_command_returns(gpu):
    one = gpu.start()
    one("take(40), cache(100)")

    def pool_after(verb, *more):
        gpu.command(verb, one.pid, *more)
        return workers(gpu)[0]["pool"]

    assert pool_after("trim")["held_bytes"] == 40 * MiB
    assert pool_after("sleep")["held_bytes"] == 0
    assert pool_after("wake")["held_bytes"] == 40 * MiB
    assert pool_after("limit", "64MiB")["limit_bytes"] == 64 * MiB


def remove_files(state):
    for path in list(state.rglob("*")):
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)


def remove_folders(state):
    state.rename(gone := state.with_name("gone"))
    shutil.rmtree(gone)


@pytest.mark.parametrize("clean", [remove_files, remove_folders])
@pytest.mark.parametrize("front", ["wrap", "run"])
def test_a_job_is_found_again_after_a_cleaner(gpu, front, clean):
    one = gpu.launch(gpu.cli.path, front, "--")
    one("take(40), cache(200)")
    clean(gpu.folder / "state")
    shown = [(one.pid, True, True)]
    eventually(lambda: [(w["pid"], bool(w["pool"]), w["guarded"]) for w in workers(gpu)] == shown)
    eventually(lambda: gpu.command("wake", one.pid, status=None).returncode == 0)
    gpu.start()("take(150)")
    one.begin("__import__('os')._exit(0)")
    assert one.process.wait() == 0 and "guard" not in one.stderr()


@pytest.mark.parametrize("clean", [remove_files, remove_folders])
def test_children_keep_a_guard_whose_link_was_cleaned_away(gpu, tmp_path, clean):
    home = tmp_path / "my env"
    shutil.copytree(Path(moorage.__file__).parent / "lib", home / "moorage/lib")
    (home / "bin").mkdir()
    command = shutil.copy(gpu.cli.path, home / "bin")
    one = gpu.launch(command, "wrap", "--")
    clean(gpu.folder / "state")
    status, output = run_in(one, "cat", "/proc/self/maps")
    assert status == 0 and "my env/moorage/lib/libmoorage_guard.so" in output


def test_relative_paths_mean_what_they_meant_to_the_launcher(cli, tmp_path, machine_file):
    (tmp_path / "job.toml").write_text('pool-limit = "1GiB"')
    (elsewhere := tmp_path / "it's elsewhere").mkdir()
    paths = ["STATE_DIR", "CACHE_DIR", "ALLOCATION_LOG", "SIMULATE_SHARED"]
    env = {f"MOORAGE_{name}": name for name in paths} | {"MOORAGE_SIMULATE": machine_file().name}
    env["MOORAGE_OPTIONS"] = "--config job.toml"
    output = cli("wrap", "--", "env", "-0", env=env, cwd=tmp_path).stdout
    seen = dict(entry.split("=", 1) for entry in output.split("\0") if entry)
    for name in [*paths, "SIMULATE"]:
        assert seen[f"MOORAGE_{name}"] == os.path.join(tmp_path, env[f"MOORAGE_{name}"])
    inner = {"MOORAGE_OPTIONS": seen["MOORAGE_OPTIONS"]}
    assert cli.plan("wsl2", env=inner, cwd=elsewhere)["origins"]["pool-limit"]["value"] == "1GiB"
