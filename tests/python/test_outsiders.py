"""Libraries that have no bridge to the pool, played by small stand-ins, and installed bridges."""

import ast
import contextlib
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import moorage
import pytest
from hypothesis import given
from hypothesis import strategies as st
from moorage.adapters import xla_settings

JAX = {
    "jax/__init__.py": "from ._src import xla_bridge\n",
    "jax/_src/__init__.py": "",
    "jax/_src/xla_bridge.py": """
import types
backends_are_initialized = lambda: False
xla_client = types.SimpleNamespace(make_c_api_client=lambda name, options, distributed: options)
""",
}
OLD_TORCH = {
    "torch/__init__.py": "from . import _C, cuda, version\n",
    "torch/_C.py": "_accelerator_setAllocatorSettings = print\n",
    "torch/cuda.py": "empty_cache = list\n_lazy_call = lambda action: action()\n",
    "torch/version.py": "__version__, cuda = '2.4.1', '12.4'\n",
}


@pytest.fixture
def run(cli, tmp_path):
    def run(files, code, *flags, env=(), **options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        path = os.pathsep.join([str(tmp_path), cli.environment().get("PYTHONPATH", "")])
        env = {"PYTHONPATH": path, **dict(env)}
        return cli.workers("dgx-1", code, "--workers", "1", *flags, env=env, **options)

    return run


SERVED = {"allocator": "cuda_async", "preallocate": True}
FRACTION = {"memory_fraction": 0.1}
GROWING = {"memory_fraction_policy": "0.75+"}


@pytest.mark.parametrize(
    ("flags", "asked", "passed", "is_capped", "notice"),
    [
        ((), {"allocator": "default", "preallocate": False}, SERVED, True, None),
        (("--memory", "overflow"), {}, SERVED, False, None),
        (("--memory", "overflow"), FRACTION, SERVED | FRACTION, True, None),
        ((), {"allocator": "cuda_async"}, {"allocator": "cuda_async"}, False, None),
        ((), {"allocator": "platform"}, {"allocator": "platform"}, False, "'platform'"),
        (("--guard", "off"), {}, {"preallocate": False}, False, "only the guard"),
        (("--guard", "off"), GROWING, GROWING, False, "only the guard"),
        ((), GROWING, SERVED | GROWING, False, None),
        ((), GROWING | {"preallocate": False}, SERVED | GROWING, True, None),
        ((), {"memory_fraction_policy": "0.05-0.1"}, SERVED | FRACTION, True, None),
        ((), {"memory_fraction_policy": "most"}, {"memory_fraction_policy": "most"}, False, None),
    ],
)
def test_jaxs_allocator_is_chosen_as_its_client_starts(
    run, flags, asked, passed, is_capped, notice
):
    code = f"""
import os, jax
make = jax._src.xla_bridge.xla_client.make_c_api_client
assert make("tpu", {{}}, None) == {{}}
options = make("cuda", {asked}, None)
assert not [name for name in os.environ if name.startswith("XLA_")]
print((options, "MOORAGE_XLA_FRACTION_CAPS" in os.environ))
"""
    done = run(JAX, code, *flags, env={"MOORAGE_XLA_FRACTION_CAPS": "1"})
    assert ast.literal_eval(done.stdout) == (passed, is_capped)
    assert notice in done.stderr if notice else "keeps its own" not in done.stderr


POLICY = "--xla_gpu_memory_fraction_policy"
PARTITIONING = "--xla_gpu_enable_allocator_spatial_partitioning"


@pytest.mark.parametrize(
    ("options", "flags", "most"),
    [
        ({}, "", 0.75),
        (FRACTION, "", 0.1),
        ({"memory_fraction": 1e-05}, "", 1e-05),
        (GROWING, "", 1),
        (GROWING | FRACTION, "", 1),
        (GROWING | {"preallocate": False}, "", 0.75),
        (GROWING, f"{PARTITIONING}=false", 0.75),
        (GROWING, f"{PARTITIONING}=false {PARTITIONING}", 1),
        (GROWING, f"{POLICY}=0.5", 0.5),
        (FRACTION, f"--xla_dump_to='a b' {POLICY}='0.5 - 0.6'", 0.6),
        (FRACTION, f"{POLICY}=1e-3-2E-3", 0.002),
    ],
)
def test_jaxs_cap_is_the_one_that_xla_would_have(monkeypatch, tmp_path, options, flags, most):
    (tmp_path / "flags").write_text(flags)
    for setting in flags, str(tmp_path / "flags"):
        monkeypatch.setenv("XLA_FLAGS", setting)
        assert xla_settings.share_of_gpu(options, xla_settings.flags()).most == most


@given(st.text("0123456789.eE+- ") | st.text())
def test_any_policy_gives_a_positive_cap_or_is_left_to_xla(policy):
    with contextlib.suppress(ValueError):
        share = xla_settings.share_of_gpu({"memory_fraction_policy": policy}, {})
        assert share.most > 0 and (share.most <= 1 or not share.grows)


def test_jax_keeps_the_arena_that_nccl_registers(run):
    code = "import jax; print(jax._src.xla_bridge.xla_client.make_c_api_client('cuda', {}, None))"
    done = run(JAX, code, env={"XLA_FLAGS": "--xla_gpu_enable_nccl_user_buffers=true"})
    assert done.stdout == "{}\n" and "jax keeps its own memory: XLA_FLAGS has" in done.stderr


def test_tensorflow_keeps_the_allocator_that_honours_its_limits(run):
    code = "import os, tensorflow; print(os.environ.get('TF_GPU_ALLOCATOR'))"
    done = run({"tensorflow.py": ""}, code, "--share", "all")
    assert done.stdout == "None\n" and "keeps its own" not in done.stderr


def test_an_old_rmm_keeps_its_own_memory(run):
    files = {
        "rmm/__init__.py": "from . import mr\n__version__ = '25.10.00'\n",
        "rmm/mr.py": "class DeviceMemoryResource: pass\nclass CallbackMemoryResource: pass\n",
    }
    done = run(files, "import rmm; print('fine')")
    assert done.stdout == "fine\n"
    assert "rmm keeps its own memory: version 25.10.00 is too old" in done.stderr


@pytest.mark.parametrize("flags", [(), ("--pool-limit", "1GiB"), ("--memory", "overflow")])
def test_an_old_torch_keeps_its_expandable_segments_where_the_pool_maps_pages(run, flags):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    done = run(OLD_TORCH, "import torch", *flags, env=env)
    assert done.stdout == "" and "expandable" not in done.stderr


def test_an_old_torch_is_served_within_the_limit_and_the_job_hears_once(run):
    code = "import os, torch; print(os.environ['MOORAGE_SERVE_TORCH'])"
    env = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"}
    flags = ("--workers", "3", "--pool-limit", "1GiB", "--memory", "managed")
    done = run(OLD_TORCH, code, *flags, env=env)
    assert done.stdout.count("max_split_size_mb:64,expandable_segments:False\n") == 3
    assert done.stdout.count(" 1\n") == 3
    assert done.stderr.count("on top of the pool: version 2.4.1 is too old") == 1


def test_the_processes_of_a_wrapped_job_also_give_one_notice(cli, tmp_path):
    (tmp_path / "cupy.py").write_text("")
    thrice = ["sh", "-c", 'for _ in 1 2 3; do "$0" -c "import cupy"; done', sys.executable]
    env = {"MOORAGE_STATE_DIR": tmp_path / "state"}
    for _ in range(2):
        done = cli.on("dgx-1", "wrap", "--", *thrice, env=env, cwd=tmp_path)
        assert done.stderr.count("cupy keeps its own memory") == 1
    assert len(list((tmp_path / "state/notices").iterdir())) == 1


def test_require_pool_ends_a_program_even_if_it_catches_everything(run):
    code = """
print("before")
try:
    import torch
except BaseException:
    print("after")
"""
    done = run(OLD_TORCH, code, "--require-pool", status=1)
    assert done.stdout == "before\n"
    assert "--require-pool ends this process, because torch keeps its own" in done.stderr


def test_bridges_built_into_the_installation_need_no_compiler_and_no_cache(cli, tmp_path):
    home = tmp_path / "site/moorage"
    unneeded = shutil.ignore_patterns("libexec", "simulator", "__pycache__")
    shutil.copytree(Path(moorage.__file__).parent, home, ignore=unneeded)
    shutil.rmtree(home / "lib/bridges", ignore_errors=True)
    compiler = tmp_path / "c++"  # It only makes the file that its last argument names.
    compiler.write_text('#!/bin/sh\nfor output; do :; done\n: > "$output"\n')
    compiler.chmod(0o755)

    def module(name, **env):
        env = cli.environment({"PYTHONPATH": home.parent, **env})
        command = [sys.executable, "-m", name]
        return subprocess.check_output(command, env=env, text=True, umask=0o077)

    built = dict(
        line.split(": ") for line in module("moorage.build_bridges", CXX=compiler).splitlines()
    )
    assert set(built) == {"torch", "rmm"}
    for path in (home / "lib/bridges", *map(Path, built.values())):
        assert path.stat().st_mode & stat.S_IROTH
    found = module("moorage.adapters.torch_bridge", CXX="false", MOORAGE_CACHE_DIR="/dev/null/x")
    assert found == f"built: {built['torch']}\n"
