"""Sharing memory between processes on the simulator, when one of them is in trouble or outside."""

import pytest

PRELUDE = """
import ctypes, multiprocessing, os, resource, signal, subprocess, sys, time
import moorage
from ctypes import byref, c_size_t, c_uint64, c_void_p
MiB = 1 << 20
pool = ctypes.CDLL(os.path.join(os.path.dirname(moorage.__file__), "lib/libmoorage.so"))
pool.moorage_last_error.restype = ctypes.c_char_p
driver = ctypes.CDLL("libcuda.so.1")
Ticket = ctypes.c_char * 128
class Pages(ctypes.Structure):
    _fields_ = [("ticket", ctypes.c_ubyte * 128), ("offset", c_size_t), ("count", c_size_t),
                ("page_bytes", c_size_t), ("descriptors", ctypes.POINTER(ctypes.c_int)),
                ("legacy", ctypes.c_ubyte * 64)]
def done(status):
    assert status == 0, pool.moorage_last_error()
def take(size):
    shared, client, block = c_void_p(), c_void_p(), c_void_p()
    done(pool.moorage_pool_get(0, byref(shared)))
    done(pool.moorage_client_get(shared, b"test", byref(client)))
    done(pool.moorage_allocate(client, c_size_t(size), None, byref(block)))
    return block
def export(block):
    ticket = Ticket()
    done(pool.moorage_export(block, ticket))
    return ticket.raw
def export_pages(block):
    pages = Pages()
    done(pool.moorage_export_pages(block, byref(pages)))
    return pages
def receive(ticket):
    "The simulator's memory is the host's, so the address can be read."
    view = c_void_p()
    if pool.moorage_import(ticket, 0, byref(view)):
        sys.exit(pool.moorage_last_error().decode())
    return view.value
def take_exported_before(size):
    "The simulator opens a file of its own for each page, the first time that it is exported."
    block = take(size)
    done(pool.moorage_import_close(c_void_p(receive(export(block)))))
    return block
def from_exporter(work):
    "What `work` sends from a child, which lives until we end."
    ours, theirs = multiprocessing.Pipe()
    if (child := os.fork()) == 0:
        ours.close()
        try:
            theirs.send(work())
            theirs.poll(None)
        finally:
            os._exit(0)
    from_exporter.pipe = ours
    return child, ours.recv()
def holder_of(ticket):
    return int.from_bytes(ticket[4:8], sys.byteorder)
def eventually(holds):
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)
def has_ended(pid):
    try:
        return open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
def leave_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    taken = []
    try:
        while True:
            taken.append(os.dup(0))
    except OSError:
        for one in taken[:count]:
            os.close(one)
"""


@pytest.fixture
def run(cli):
    def run(code, status=0, memory="device"):
        flags = ("--workers", 1, "--pool-limit", "1GiB", "--memory", memory)
        return cli.workers("dgx-1", PRELUDE + code, *flags, status=status, timeout=25)

    return run


def test_thousands_of_blocks_in_one_page_are_mapped_once(run):
    code = """
def work():
    blocks = [take(512) for _ in range(2000)]
    for index, block in enumerate(blocks):
        c_uint64.from_address(block.value).value = index
    return [export(block) for block in blocks]
views = [receive(ticket) for ticket in from_exporter(work)[1]]
assert [c_uint64.from_address(view).value for view in views] == list(range(2000))
for view in views:
    assert driver.moorage_sim_calls(b"cuMemUnmap") == 0
    done(pool.moorage_import_close(c_void_p(view)))
assert driver.moorage_sim_calls(b"cuMemMap") == driver.moorage_sim_calls(b"cuMemUnmap") == 1
"""
    run(code)


@pytest.mark.parametrize("ending", ["close", "exit", "kill"])
@pytest.mark.parametrize(
    ("size", "memory"), [(512, "device"), (5 << 20, "device"), (5 << 20, "plain")]
)
def test_a_freed_block_is_kept_until_its_last_importer_has_gone(run, size, memory, ending):
    code = f"""
IMPORTER = {PRELUDE!r} + '''
view = receive(bytes.fromhex(input()))
print(flush=True)
input()
assert c_uint64.from_address(view).value == 17
if sys.argv[1] == "close":
    done(pool.moorage_import_close(c_void_p(view)))
print(flush=True)
sys.stdin.read()
'''
def step(importer, line=""):
    print(line, file=importer.stdin, flush=True)
    assert importer.stdout.readline()
def held():
    moorage.trim()
    return moorage.stats()["held_bytes"]
block = take({size})
c_uint64.from_address(block.value).value = 17
command, pipes = [sys.executable, "-c", IMPORTER, "{ending}"], dict(stdin=-1, stdout=-1, text=True)
importers = [subprocess.Popen(command, **pipes) for _ in range(2)]
for importer in importers:
    step(importer, export(block).hex())
done(pool.moorage_free(block, None))
for importer in importers:
    other = take({size})
    c_uint64.from_address(other.value).value = 99
    done(pool.moorage_free(other, None))
    assert held() >= {size}
    step(importer)
    if "{ending}" != "close":
        importer.kill() if "{ending}" == "kill" else importer.stdin.close()
        importer.wait()
assert held() == 0
"""
    run(code, memory=memory)


def test_a_plain_block_that_a_reset_took_from_its_importer_is_not_used_again(run):
    code = f"""
IMPORTER = {PRELUDE!r} + '''
view = receive(bytes.fromhex(sys.argv[1]))
print(flush=True)
sys.stdin.read()
done(pool.moorage_import_close(c_void_p(view)))
'''
block = take(32 * MiB)
command = [sys.executable, "-c", IMPORTER, export(block).hex()]
importer = subprocess.Popen(command, stdin=-1, stdout=-1)
assert importer.stdout.readline()
done(pool.moorage_free(block, None))
assert moorage.stats()["waiting_bytes"] == 32 * MiB
assert driver.cuDevicePrimaryCtxReset_v2(0) == 0
assert moorage.stats()["waiting_bytes"] == moorage.stats()["held_bytes"] == 0
importer.communicate()
context = c_void_p()
assert driver.cuDevicePrimaryCtxRetain(byref(context), 0) == driver.cuCtxSetCurrent(context) == 0
for _ in range(2):
    block = take(32 * MiB)
    assert driver.cuMemsetD8Async(block, 1, c_size_t(32 * MiB), None) == 0
    export(block)
    done(pool.moorage_free(block, None))
    moorage.trim()
assert moorage.stats()["held_bytes"] == 0
"""
    run(code, memory="plain")


@pytest.mark.parametrize("adopts_orphans", [0, 1])
def test_the_holder_goes_unnoticed_and_leaves_nothing(run, adopts_orphans):
    code = f"""
def work():
    ctypes.CDLL(None).prctl(36, {adopts_orphans}, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    block, (reader, writer) = take(4096), os.pipe2(0)
    ticket = export(block)
    os.close(writer)
    assert os.read(reader, 1) == b"" and not signal.sigpending()
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return ticket
exporter, ticket = from_exporter(work)
assert os.getsid(holder_of(ticket)) != os.getsid(exporter)
assert receive(ticket)
assert not [name for name in os.listdir("/dev/shm") if ticket[24:40].hex() in name]
os.kill(exporter, signal.SIGKILL)
eventually(lambda: has_ended(holder_of(ticket)))
"""
    run(code)


def test_a_killed_holder_is_replaced_and_its_blocks_are_never_reused(run):
    code = """
block = take(4096)
ticket = export(block)
os.kill(holder_of(ticket), signal.SIGKILL)
eventually(lambda: has_ended(holder_of(ticket)))
done(pool.moorage_import_close(c_void_p(receive(export(block)))))
done(pool.moorage_free(block, None))
assert take(4096).value != block.value
"""
    run(code)


def test_a_stopped_holder_delays_the_reuse_and_not_the_exporter(run):
    code = """
block = take(4096)
holder = holder_of(export(block))
os.kill(holder, signal.SIGSTOP)
done(pool.moorage_free(block, None))
moorage.trim()
assert moorage.stats()["held_bytes"] > 0
os.kill(holder, signal.SIGCONT)
eventually(lambda: (moorage.trim(), moorage.stats()["held_bytes"])[1] == 0)
"""
    run(code)


def test_a_holder_keeps_more_pages_than_it_may_open_files(run):
    code = """
def work():
    # The simulator needs a file for each of the 91 pages, and the holder one for each run of them.
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    blocks = [take(MiB + 4096) for _ in range(180)]
    for index, block in enumerate(blocks):
        c_uint64.from_address(block.value).value = index
    return [export(block) for block in blocks]
for index, ticket in enumerate(from_exporter(work)[1]):
    view = receive(ticket)
    assert c_uint64.from_address(view).value == index
    done(pool.moorage_import_close(c_void_p(view)))
"""
    run(code)


def test_a_dead_exporter_is_named_at_once_though_its_child_lives(run):
    code = """
until_our_end, ours = os.pipe()
def work():
    ticket = export(take(4096))
    if os.fork() == 0:
        os.close(ours)
        os.read(until_our_end, 1)
        os._exit(0)
    return ticket
exporter, ticket = from_exporter(work)
os.kill(exporter, signal.SIGKILL)
os.waitpid(exporter, 0)
receive(ticket)
"""
    assert "the process that sent it has ended" in run(code, status=1).stderr


def test_an_exporter_with_few_descriptors_sends_a_few_pages_at_a_time(run):
    code = """
def work():
    block = take_exported_before(100 * MiB)
    c_uint64.from_address(block.value + 99 * MiB).value = 17
    leave_descriptors(3)
    return export(block)
assert c_uint64.from_address(receive(from_exporter(work)[1]) + 99 * MiB).value == 17
"""
    run(code)


def test_an_exporter_with_no_descriptors_says_so_and_its_tickets_still_open(run):
    code = """
def work():
    ticket, other = export(take(4096)), take(4 * MiB)
    leave_descriptors(0)
    assert pool.moorage_export(other, Ticket()) != 0
    return ticket, pool.moorage_last_error().decode()
ticket, message = from_exporter(work)[1]
assert receive(ticket) and "ulimit -n" in message, message
"""
    run(code)


def test_descriptors_for_outside_receivers_leave_the_program_its_own(run):
    code = """
block = take_exported_before(120 * MiB)
hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
pages = export_pages(block)
numbers = pages.descriptors[: pages.count]
assert len(set(numbers)) == 60 and not set(numbers) & set(range(32, 128)), numbers
assert resource.getrlimit(resource.RLIMIT_NOFILE) == (128, hard)
def are_open():
    return {os.path.exists(f"/proc/self/fd/{number}") for number in numbers}
assert are_open() == {True}
if os.fork() == 0:
    os._exit(are_open() != {False})
assert os.wait()[1] == 0
done(pool.moorage_free(block, None))
assert are_open() == {False}

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
pages = export_pages(take(40 * MiB))
assert not pages.descriptors and receive(bytes(pages.ticket))
"""
    run(code)


def test_a_legacy_handle_opens_under_moorage_and_nowhere_else(run):
    code = """
OPENER = '''
import ctypes, sys
class Handle(ctypes.Structure):
    _fields_ = [("raw", ctypes.c_ubyte * 64)]
driver, context, view = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxSetCurrent(context)
handle = Handle.from_buffer_copy(sys.stdin.buffer.read())
result = driver.cuIpcOpenMemHandle_v2(ctypes.byref(view), handle, 1)
print(result, view.value and ctypes.c_uint64.from_address(view.value).value)
'''
take(512)
block, handle = take(4096), ctypes.create_string_buffer(64)
c_uint64.from_address(block.value).value = 17
assert driver.cuIpcGetMemHandle(handle, block) == 0
for preload in os.environ["LD_PRELOAD"], "":
    env = os.environ | {"LD_PRELOAD": preload}
    subprocess.run([sys.executable, "-c", OPENER], input=handle.raw, env=env)
"""
    assert run(code).stdout.replace("[0]", "").split() == ["0", "17", "1", "0"]
