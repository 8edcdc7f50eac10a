"""Programs that together hold more than a simulated GPU of 256 MiB."""

import os
import random
import signal
import time

import pytest
from neighbour_support import MiB
from waiting import eventually

OVERFLOW = ("--memory", "overflow", "--headroom", "0")


def moved(*tenants):
    return sum(one.stat("paged_in_bytes") + one.stat("paged_out_bytes") for one in tenants)


@pytest.mark.parametrize("memory", ["overflow", "paged"])
def test_three_servers_of_half_the_gpu_answer_in_turn(gpu, memory):
    servers = [gpu.start("--memory", memory) for _ in range(3)]
    for server in servers:
        server("take(128)")
    for server in servers * 2:
        time.sleep(0.1)
        server("check()")
        assert server("held()") == 128
        assert sum(one("held()") for one in servers) >= 232  # All but the headroom, and a margin.
        before = moved(*servers)
        server("check()")
        assert moved(*servers) == before


def test_the_longest_idle_gives_first_and_a_busy_one_last(gpu):
    busy, early, late = (gpu.start(*OVERFLOW) for _ in range(3))
    busy("take(80), keep_busy()")
    for one in early, late:
        one("take(80)")
        time.sleep(0.3)
    gpu.start()("take(120)")
    assert (busy("held()"), early("held()")) == (80, 0) and 50 <= late("held()") <= 56


def test_a_program_under_device_loses_no_live_page(gpu):
    keeper, pager, other = gpu.start(), gpu.start(*OVERFLOW), gpu.start()
    keeper("take(200)")
    pager("take(150), check()")
    other.fails("take(100)")
    assert (keeper("held()"), keeper.stat("paged_out_bytes")) == (200, 0)
    assert pager("held()") == 56  # It would not have helped.


def test_a_busy_program_makes_way_for_one_that_would_fail_and_keeps_its_pool_size(gpu):
    pager, other = gpu.start(*OVERFLOW, "--pool-size", "40MiB"), gpu.start()
    pager("take(240), keep_busy()")
    other("(block := take(200))")
    other.fails("take(30)")
    assert 40 <= pager("held()") <= 56
    other("free(block)")
    eventually(lambda: pager("held()") == 240)
    pager("rest(), check()")


@pytest.mark.parametrize("memory", ["overflow", "paged"])
def test_two_busy_programs_settle_on_fair_shares(gpu, memory):
    pair = [gpu.start("--memory", memory, "--headroom", "0") for _ in range(2)]
    for one in pair:
        one("take(200), keep_busy()")
    eventually(lambda: all(112 <= one("held()") <= 144 for one in pair))
    time.sleep(1.2)
    shares = [one("held()") for one in pair]
    for _ in range(25):
        time.sleep(0.1)
        assert [one("held()") for one in pair] == shares
    pair[0]("rest()")
    eventually(lambda: pair[1]("held()") == 200)
    pair[1]("rest()")
    assert [one("check()") for one in pair] == [200 * MiB] * 2


SEEDS = os.environ.get("MOORAGE_SHARING_SEEDS", "1").split()


@pytest.mark.parametrize("seed", SEEDS)
def test_eight_processes_keep_every_byte_whatever_happens(gpu, seed):
    choose = random.Random(seed)

    def start():
        memory = choose.choice(["device", "overflow", "paged"])
        extra = choose.choice([[], [], ["--sleep-after", "0.1"], ["--pool-size", "4MiB"]])
        return gpu.start("--memory", memory, "--host-limit", "96MiB", *extra, mib=56)

    tenants = [start() for _ in range(8)]
    compared = 0
    for _ in range(4):
        for one in tenants:
            one.begin(f"wander({choose.getrandbits(32)}, 30)")
        victim, paused = choose.sample(tenants, 2)
        time.sleep(choose.uniform(0, 0.2))
        os.kill(paused.pid, signal.SIGSTOP)
        time.sleep(choose.uniform(0, 0.2))
        os.kill(victim.pid, signal.SIGKILL)
        os.kill(paused.pid, signal.SIGCONT)
        tenants.remove(victim)
        for one in choose.sample(tenants, 3):
            verb = choose.choice(["sleep", "wake", "trim"])
            assert gpu.command(verb, one.pid, status=None, timeout=60).returncode in (0, 1)
        compared += sum(one.answer() for one in tenants)
        tenants.append(start())
    for one in tenants:
        assert one("check(), driver.moorage_sim_violations()")[1] == 0
    assert compared > 200 * MiB and moved(*tenants) > 56 * MiB
