"""A member's damaged or false files and messages cost another's program neither data nor life."""

import contextlib
import os
import random
import socket
import struct

import pytest
from commons_support import ANN, BOB
from false_member import (
    DONE,
    HEADING,
    LEND_HOST,
    LEND_IDLE,
    LEND_LIVE,
    LEND_LIVE_IF_IDLE,
    OCCUPIED,
    OFFER,
    RECALL,
    REFUSED,
    FalseMember,
    answer,
    packet_socket,
)
from neighbour_support import MiB
from waiting import eventually

OVERFLOW = ("--memory", "overflow", "--headroom", "0")


@pytest.fixture
def false(lab):
    with contextlib.closing(FalseMember(lab)) as member:
        yield member


def test_commands_and_nonsense_are_refused(lab, false):
    ann = lab.start_as(ANN)
    ann("take(16), cache(100)")
    before = ann("moorage.stats()")
    (path,) = lab.files_of(ANN, "socket")
    for kind in range(LEND_HOST, 13):
        assert false.send(path, false.request(kind, 4 * MiB))[1:] == (0, b"")
    good = false.request(LEND_IDLE, 50 * MiB)
    for message in b"?", good[:-1], good + b"x", false.request(LEND_IDLE, 2**64 - 1):
        assert false.send(path, message) == (REFUSED, 0, b"")
    assert ann("moorage.stats()") == before and ann("check()") == 16 * MiB
    eventually(lambda: false.send(path, good)[1] > 0)


def test_whatever_a_member_claims_a_busy_program_keeps_its_share(lab, false):
    ann = lab.start_as(ANN, *OVERFLOW)
    ann("take(16), cache(220)")
    (path,) = lab.files_of(ANN, "socket")
    # After one loan its cache is known to be unused, so more can go beside a kernel.
    eventually(lambda: false.send(path, false.request(LEND_IDLE, 2 * MiB))[1] > 0)
    ann("run_endlessly()")
    for kind in LEND_IDLE, LEND_LIVE, LEND_IDLE:
        false.send(path, false.request(kind, 2**40))
        assert ann("held()") == 128
    ann("end_kernel(), check()")


def test_a_program_of_low_priority_keeps_its_share_while_a_kernel_runs(lab, false):
    ann = lab.start_as(ANN, *OVERFLOW, "--priority", "low")
    ann("take(100), run_endlessly(), time.sleep(0.4)")
    (path,) = lab.files_of(ANN, "socket")
    assert false.send(path, false.request(LEND_LIVE_IF_IDLE, 2**40))[:2] == (OCCUPIED, 0)
    assert ann("end_kernel(), check(), held()")[2] == 100


def test_a_member_cannot_claim_what_was_offered_to_a_program_that_has_ended(lab, false):
    ann, ended = lab.start_as(ANN, *OVERFLOW), 0x99
    ann("take(200), (socket := __import__('socket')) and 0")
    (own,) = (lab.env_of(ANN)["MOORAGE_STATE_DIR"] / "neighbours").glob("*.socket")
    (path,) = lab.files_of(ANN, "socket")

    def ask_for_offer():
        """Only the program's own user may."""
        ann("(line := socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) and 0")
        ann(f"line.connect({str(own)!r}), line.send({false.request(OFFER, 2**40, ended)!r})")
        return HEADING.unpack_from(bytes(ann("list(line.recv(2000)), line.close()")[0]))

    eventually(lambda: ask_for_offer()[3] >= 200 * MiB)
    ann("run_endlessly()")
    for asker in ended, 0:
        assert false.send(path, false.request(LEND_LIVE_IF_IDLE, 2**40, asker))[:2] == (OCCUPIED, 0)
        ask_for_offer()  # A busy program withdraws its offer.
    assert ann("held()") == 200
    ann("end_kernel(), check()")


@pytest.mark.parametrize(
    "reply",
    [answer(DONE, 2**50), answer(DONE, 1), answer(OCCUPIED), b"nonsense", None],
    ids=["everything", "a-byte", "later", "nonsense", "silence"],
)
def test_false_answers_end_and_the_program_goes_on(lab, false, reply):
    bob, ann = lab.start_as(BOB, joins=False), lab.start_as(ANN, *OVERFLOW)
    ann("take(100), moorage.sleep()")
    bob("take(200)")
    false.reply = lambda: reply
    assert ann("check(), take(20), check()")[2] == 120 * MiB
    assert false.requests


@pytest.mark.parametrize("share", ["all", "torch"], ids=["for-its-pool", "for-the-driver"])
@pytest.mark.parametrize("owes", [0, 2**40])
def test_a_lender_lives_though_its_borrower_only_says_that_it_has_repaid(lab, false, share, owes):
    ann, stranger = lab.start_as(ANN, "--share", share), lab.start_as(BOB, joins=False)
    ann("(data := moorage.Buffer(128 * MiB)), cache(128)")
    (path,) = lab.files_of(ANN, "socket")
    false.show_loans(lab.id_of(ANN), 2**40)
    false.reply = lambda: answer(DONE, 2**40)
    eventually(lambda: false.send(path, false.request(LEND_IDLE, 2**40)) and ann("held()") == 128)
    stranger("take(128)")  # It keeps the memory on the false member's behalf.
    false.show_loans(lab.id_of(ANN), owes)
    assert ann("take(100), check()")[1] == 100 * MiB and ann.stat("host_bytes") >= 100 * MiB


def test_a_loan_that_was_never_made_is_not_owed(lab, false):
    ann, stranger = lab.start_as(ANN), lab.start_as(BOB, joins=False)
    ann("take(16)")
    stranger("(block := take(240))")
    false.show_loans(lab.id_of(ANN), 2**40)
    false.reply = lambda: answer(DONE, 2**40, flag=1)
    ann.fails("take(100)")
    stranger("free(block), moorage.trim()")
    ann("take(100)")
    assert false.send(*lab.files_of(ANN, "socket"), false.request(RECALL, 2**40))[1] == 0
    assert ann("held()") == 116


@pytest.mark.parametrize("user", [ANN, BOB])
def test_only_the_lender_can_recall(lab, false, user):
    lender, borrower = lab.start_as(user, joins=user != ANN), lab.start_as(ANN)
    lender("cache(256), time.sleep(0.1)")
    borrower("take(100)")
    (card,) = (lab.env_of(user)["MOORAGE_STATE_DIR"] / "neighbours").glob(f"{lender.pid}-*.card")
    for asker in false.ID, int(card.stem.partition("-")[2], 16):
        assert false.send(*lab.files_of(ANN, "socket"), false.request(RECALL, 2**40, asker))[1] == 0
    assert borrower("held()") == 100 and borrower.stat("borrowed_bytes") == 100 * MiB


def test_a_false_card_changes_neither_the_free_figure_nor_the_host_limit(lab, false):
    ann = lab.start_as(ANN, *OVERFLOW, "--host-limit", "64MiB")
    struct.pack_into("QQ", false.card, 24, 2**50, 2**50)  # Its host memory.
    false.show(false.card)
    assert lab.top(ANN)["members"][0]["host_bytes"] == 2**50
    lab.start_as(BOB, joins=False)("take(200)")
    assert ann("take(2), free_figure()")[1] <= 56 + 64
    assert ann("take(100), check()")[1] == 102 * MiB


def test_damaged_cards_and_planted_files_are_passed_over(lab, false):
    ann, bob = lab.start_as(ANN), lab.start_as(BOB)
    ann("take(8), cache(180)")
    (private,) = (lab.env_of(ANN)["MOORAGE_STATE_DIR"] / "neighbours").glob("*.card")
    precious = lab.env_of(BOB)["MOORAGE_STATE_DIR"] / "precious"
    precious.write_bytes(false.card)
    os.chown(precious, BOB, BOB)
    os.mkfifo(lab.commons / "pipe.card", 0o666)
    (lab.commons / "folder.card").mkdir()
    for name, target in ("zero", "/dev/zero"), ("own", precious), ("loop", "loop.card"):
        (lab.commons / f"{name}.card").symlink_to(target)
    with (lab.commons / "huge.card").open("w") as huge:
        huge.truncate(2**40)
    # The false card's socket now leads to one that takes the commands of its user.
    false.stem.with_suffix(".socket").unlink()
    false.stem.with_suffix(".socket").symlink_to(private.with_suffix(".socket"))
    ann.fails("cache(250)")
    assert ann("held()") >= 8

    choose = random.Random(1)
    for turn in range(12):
        card = bytearray(false.card)
        for _ in range(4):
            card[choose.randrange(24, len(card))] = choose.randrange(256)
        false.show(card[: choose.choice([0, 100, len(card), len(card), len(card)])])
        eventually(lambda turn=turn: (ann, bob)[turn % 2]("attempt(cache, 180)"))
    lab.command_as(BOB, "top", "--commons", lab.commons)
    assert ann("check()") == 8 * MiB and precious.read_bytes() == false.card


def test_a_lender_lives_though_a_crowd_of_files_hides_its_borrower(lab):
    ann, bob = lab.start_as(ANN), lab.start_as(BOB)
    ann("take(16), cache(240)")
    eventually(lambda: bob("attempt(take, 100)"))
    crowd = lab.commons / "crowd"
    crowd.touch()
    for number in range(30_000):
        os.link(crowd, lab.commons / f"{number:016x}.card")
    assert ann("[take(48) for _ in range(5)], check()")[1] == 256 * MiB
    assert bob("check()") == 100 * MiB
    bob.process.communicate()
    eventually(lambda: ann("check(), held()")[1] == 256)


def test_a_link_in_the_place_of_a_removed_card_is_not_written_through(lab):
    ann = lab.start_as(ANN)
    ann("take(8)")
    precious = lab.env_of(ANN)["MOORAGE_STATE_DIR"] / "precious"
    precious.write_text("mine")
    os.chown(precious, ANN, ANN)
    (lab.commons / "link").symlink_to(precious)
    (lab.commons / "link").rename(*lab.files_of(ANN, "card"))
    eventually(lambda: "takes no part in the commons" in ann.stderr())
    assert precious.read_text() == "mine" and ann("check()") == 8 * MiB
    # Nobody could recall a loan from it.
    bob = lab.start_as(BOB)
    bob("cache(200)")
    ann.fails("cache(180)")
    assert bob("held()") == 200


def test_many_calls_and_passed_descriptors_use_up_nothing(lab):
    ann, bob = lab.start_as(ANN), lab.start_as(BOB)
    ann("take(8), cache(180)")
    (path,) = lab.files_of(ANN, "socket")
    used = "len(os.listdir('/proc/self/fd')), len(os.listdir('/proc/self/task'))"
    before = ann(used)
    with contextlib.ExitStack() as stack:
        for number in range(300):
            line = stack.enter_context(packet_socket())
            line.connect(str(path))
            if number % 2:
                with contextlib.suppress(OSError):  # It has hung up, or the kernel refuses them.
                    socket.send_fds(line, [b"?"], [0] * 200)
        assert all(now - was < 100 for now, was in zip(ann(used), before, strict=True))
        assert "awake" in lab.command_as(ANN, "wake", ann.pid).stdout
        eventually(lambda: bob("attempt(cache, 180)"))
    eventually(lambda: ann(used)[0] <= before[0])
    assert ann("check()") == 8 * MiB
