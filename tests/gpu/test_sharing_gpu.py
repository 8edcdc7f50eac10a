"""Lending, sleep and taking turns between PyTorch programs. bench/sharing.py times the same."""

import sys
import time
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))
from sharing import RAM, GiB, Program, running, seconds_to_answer, server, stranger
from workloads.llm_servers import on_gpu

pytestmark = pytest.mark.whole_gpu


def test_a_cache_that_fills_the_gpu_is_lent_even_for_a_context():
    with running(server()) as (notebook,):
        size = notebook("free_bytes")
        notebook("leave", 64 << 20)
        notebook("leave", size)
        # A loan must fit the default host limit, and the programs take whole gibibytes.
        wanted = int(min(0.7 * size, 0.4 * RAM) / GiB) * GiB
        with running(Program([], "take_memory", "cupy")) as (taker,):
            taker("take", wanted)
            assert notebook("figures")["held_bytes"] <= size - wanted
            notebook("use_and_free", int(0.7 * size))


def test_a_recall_moves_the_borrowers_model_and_its_graph_gives_the_same_answer():
    with running(stranger(), server(), server()) as (probe, lender, borrower):
        lender("use_and_free", GiB)  # Its kernel is loaded while there is room.
        lender.command("trim")
        probe("leave", 5 * GiB)
        lender("use_and_free", 4 * GiB)
        borrower("load", 2 * GiB)
        digest = borrower("ask")["digest"]
        assert borrower("figures")["borrowed_bytes"] >= GiB // 2
        lender("use_and_free", 4 * GiB)
        assert borrower("figures")["paged_out_bytes"] > 0
        assert lender("figures")["host_bytes"] == 0
        seconds_to_answer(borrower, digest)


def test_a_sleeper_leaves_the_gpu_and_its_graph_gives_the_same_answer():
    with running(stranger(), server(), server("--sleep-after", "1")) as (probe, model, dozer):
        size = model("load", 2 * GiB)
        dozer("load", GiB)
        digest, dozers = model("ask")["digest"], dozer("ask")["digest"]
        for _ in range(2):
            free = probe("free_bytes")
            model.command("sleep")
            assert model("figures")["held_bytes"] == 0 and probe("free_bytes") >= free + size
            seconds_to_answer(model, digest)
            assert model("figures")["held_bytes"] >= size
        deadline = time.monotonic() + 20
        while not dozer("figures")["asleep"]:
            assert time.monotonic() < deadline
            probe("small_steps")
        seconds_to_answer(dozer, dozers)


def test_a_server_with_a_graph_goes_through_ten_deep_sleeps():
    with running(server()) as (model,):
        model("load", GiB)
        digest = model("ask")["digest"]
        listed = len(on_gpu())
        # Each kind of call gets to be the one that wakes it.
        for first_request in ("ask", "small_steps", "wait", "multiply", "free_bytes") * 2:
            model(first_request)
            seconds_to_answer(model, digest)
            model.command("sleep", "--deep")
            assert model("figures")["deep_asleep"]
            assert len(on_gpu()) == listed - 1 and model.process.pid not in on_gpu()
        seconds_to_answer(model, digest)
        model.command("sleep", "--deep")
        model.process.stdin.close()
        assert model.process.wait(30) == 0
        model.process.stdin = None


@pytest.mark.parametrize("memory", ["overflow", "paged"])
def test_servers_that_do_not_fit_together_answer_in_turn(memory):
    with running(stranger(), *(server("--memory", memory) for _ in range(3))) as (probe, *servers):
        probe("leave", 5 * GiB)
        digests = [one("load", 2 * GiB) and one("ask")["digest"] for one in servers]
        for one, digest in [*zip(servers, digests, strict=True)] * 2:
            seconds_to_answer(one, digest)
            assert one("figures")["held_bytes"] >= 2 * GiB
        assert all(one("figures")["paged_in_bytes"] > 0 for one in servers)
