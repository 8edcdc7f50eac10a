"""The guard under the real driver, runtimes and tools."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

FIRST_USES = {
    "torch": "import torch\ntorch.ones(1, device='cuda')\n",
    "cupy": "import cupy\ncupy.empty(1)\n",
    "numba": "from numba import cuda\ncuda.device_array(1)\n",
    "jax": "import jax\njax.device_put(1.0, jax.devices('gpu')[0])\n",
}


def run(*command, status=0):
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=240)
    assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
    return done


def doctor(*command, status=0):
    return json.loads(run("moorage", "doctor", "--json", "--", *command, status=status).stdout)


def work(*command, flags=(), status=0):
    """Run one worker, of which the guard must have nothing to say."""
    flags = ["--workers", "1", "--guard", "strict", *flags]
    done = run("moorage", "run", *flags, "--", *command, status=status)
    assert "\n  cost " not in done.stderr, done.stderr
    assert "is unknown" not in done.stderr, done.stderr
    return done


def python(folder, text):
    script = folder / "main.py"
    script.write_text(textwrap.dedent(text).lstrip("\n"))
    return sys.executable, script


def place(frame):
    return Path(frame["file"] or "").name, frame["line"]


@pytest.mark.parametrize("library", FIRST_USES)
def test_doctor_names_the_importing_line(library, tmp_path):
    (tmp_path / "eager.py").write_text(FIRST_USES[library])
    report = doctor(*python(tmp_path, "import os\nimport eager\n"))
    shown = json.dumps(report, indent=1)
    contexts = [context for process in report["processes"] for context in process["contexts"]]
    assert len(contexts) == 1, shown
    site = contexts[0]["site"]
    assert [place(frame) for frame in site["imports"][:1]] == [("main.py", 2)], shown
    assert place(site)[0] == "eager.py", shown
    assert contexts[0]["uuid"] in run("moorage", "devices").stdout
    assert report["verdict"] == "clean", shown


@pytest.mark.parametrize(("question", "status"), [("is_available", 1), ("device_count", 0)])
def test_a_change_of_visibility_after_a_question_to_torch(question, status, tmp_path):
    program = (
        f"import os, torch\ntorch.cuda.{question}()\nos.environ['CUDA_VISIBLE_DEVICES'] = '0,'"
    )
    report = doctor(*python(tmp_path, program), status=status)
    if status:
        [finding] = report["findings"]
        assert (finding["kind"], place(finding["site"])) == ("late_visibility", ("main.py", 3))
        assert place(report["processes"][0]["started"]) == ("main.py", 2)


def test_cuda_in_a_forked_child(tmp_path):
    program = """
        import contextlib, os, cupy
        cupy.empty(1)
        if os.fork() == 0:
            with contextlib.suppress(Exception):
                cupy.empty(1 << 20)
            os._exit(0)
        os.wait()
    """
    [finding] = doctor(*python(tmp_path, program), status=1)["findings"]
    assert (finding["kind"], place(finding["site"])) == ("use_after_fork", ("main.py", 5))


@pytest.mark.whole_gpu
def test_the_pool_yields_to_cuda_malloc(tmp_path):
    program = """
        import ctypes, moorage, torch
        size = int(0.7 * torch.cuda.mem_get_info()[1])
        tensor = torch.empty(size, dtype=torch.uint8, device="cuda").zero_()
        del tensor
        assert moorage.stats()["held_bytes"] >= size, moorage.stats()

        path = next(line.split()[-1] for line in open("/proc/self/maps") if "libcudart" in line)
        runtime = ctypes.CDLL(path)
        result = runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size))
        assert result == 0, (result, moorage.stats())
        outside = moorage.stats()["outside"]
        assert outside.get(path.rpartition("/")[2], 0) >= size, outside
        assert torch.ones(8, device="cuda").sum().item() == 8
    """
    work(*python(tmp_path, program))


def test_the_profiler_records_kernels_and_a_forked_loader_is_no_finding(tmp_path):
    program = """
        import torch
        from torch.profiler import ProfilerActivity, profile
        from torch.utils.data import DataLoader
        layer = torch.nn.Conv2d(3, 8, 3).cuda()
        loader = DataLoader(torch.ones(16, 3, 8, 8), batch_size=4, num_workers=2, pin_memory=True,
                            multiprocessing_context="fork")
        batches = [batch.cuda() for batch in loader]
        assert len(batches) == 4
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            layer(batches[0]).sum().item()
        on_gpu = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
        assert any("kernel" in name for name in on_gpu), on_gpu
    """
    work(*python(tmp_path, program))


def tool(name):
    found = shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")
    return found or pytest.skip(f"{name} is not installed")


def test_compute_sanitizer_runs_and_still_finds_faults(tmp_path):
    source, program = tmp_path / "poke.cu", tmp_path / "poke"
    source.write_text("""
        __global__ void poke(char* bytes, int index) { bytes[index] = 1; }
        int main(int count, char**) {
          char* bytes;
          if (cudaMalloc(&bytes, 64) != cudaSuccess) return 2;
          poke<<<1, 1>>>(bytes, count > 1 ? 64 : 63);
          cudaDeviceSynchronize();
        }
    """)
    run(tool("nvcc"), "-arch=native", source, "-o", program)
    sanitized = [tool("compute-sanitizer"), "--error-exitcode", "9", program]
    assert "ERROR SUMMARY: 0 errors" in work(*sanitized).stdout
    assert "Invalid __global__ write" in work(*sanitized, "overrun", status=9).stdout
    report = doctor(program)
    assert [each["site"]["library"] for each in report["processes"][0]["contexts"]] == ["poke"]


def test_the_machine_check_reads_the_real_driver():
    done = subprocess.run(["moorage", "doctor", "--json"], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    levels = {check["topic"]: check["level"] for check in json.loads(done.stdout)["checks"]}
    assert levels["driver"] == "ok"
    assert {"GPU 0", "HMM/ATS", "variables", "PyTorch"} <= set(levels)
