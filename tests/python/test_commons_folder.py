"""The option --commons, and the folders that it refuses."""

import json
import os
import subprocess

import pytest
from commons_support import ANN, BOB, GUEST

SHOW = ("--", "printenv", "MOORAGE_COMMONS")


def commons_check(lab, user, *flags, **options):
    # With a Python on PATH, doctor would also compile the bridges.
    words = ["env", "PATH=/nowhere", lab.cli.path, "doctor", "--json", *flags]
    done = lab.run_as(user, *words, **options)
    (check,) = (one for one in json.loads(done.stdout)["checks"] if one["topic"] == "commons")
    return check


def test_the_folder_reaches_the_program_from_every_source(lab):
    folder, config = lab.commons, lab.folder / "site.toml"
    config.write_text(f'commons = "{folder}"')
    variable = {"MOORAGE_OPTIONS": f"--commons '{folder}'"}
    inner = ("--", "env", "--chdir", "/", lab.cli.path, "wrap")
    for words, env in [
        (["wrap", "--commons", folder], {}),
        (["wrap", "--commons", folder.name, *inner], {}),
        (["wrap", *inner], {"MOORAGE_OPTIONS": f"--commons '{folder.name}'"}),
        (["wrap", "--config", config], {}),
        (["run"], variable),
        (["exec"], variable),
    ]:
        done = lab.cli.on("wsl2", *words, *SHOW, env=env, cwd=lab.folder)
        assert done.stdout == f"{folder}\n", words
    assert lab.cli("wrap", "--commons", "none", *SHOW, env=variable, status=1).stdout == ""


def test_it_is_a_keyword_of_every_front(lab):
    code = """if True:
        import json, os, sys, moorage, moorage.ray, moorage.spark
        from moorage.dask._flags import own_flags
        folder = os.path.abspath(sys.argv[1])
        assert moorage.run(["printenv", "MOORAGE_COMMONS"], commons=sys.argv[1]) == 0
        assert folder in json.dumps(moorage.ray.runtime_env(commons=sys.argv[1]))
        assert "commons" in [name for name, _, _ in own_flags()]
        spark = moorage.spark.settings("local[1]", commons=sys.argv[1])
        assert spark == moorage.spark.settings("local[1]", commons=folder)
        assert spark != moorage.spark.settings("local[1]")
        moorage.attach(), moorage.attach(commons=sys.argv[1])
        print(os.environ["MOORAGE_COMMONS"])"""
    done = lab.cli.python("wsl2", code, lab.commons.name, cwd=lab.folder)
    assert done.stdout == f"{lab.commons}\n" * 2
    assert "without the guard this process lends no memory" in done.stderr


def link_of_a_member(lab):
    lab.commons.symlink_to(lab.commons.rename(lab.folder / "elsewhere"))
    os.lchown(lab.commons, BOB, BOB)


def link_of_a_member_behind_one_of_root(lab):
    link_of_a_member(lab)
    lab.commons.symlink_to(lab.commons.rename(lab.folder / "between").name)


@pytest.mark.parametrize(
    ("spoil", "remedy"),
    [
        (lambda lab: lab.commons.chmod(0o2770), "chmod +t"),
        (lambda lab: lab.commons.chmod(0o3775), "chmod 3770"),
        (lambda lab: os.chown(lab.commons, BOB, -1), "chown root"),
        (lambda lab: os.chown(lab.commons, ANN, -1), "chown root"),
        (lambda lab: lab.folder.chmod(0o777), "where only root can write"),
        (lambda lab: os.chown(lab.folder, BOB, -1), "where only root can write"),
        (link_of_a_member, "where only root can write"),
        (link_of_a_member_behind_one_of_root, "where only root can write"),
        (lambda lab: lab.set_acl("access", guest=0o5), "setfacl -b"),
        (lambda lab: lab.commons.rmdir(), "install -d -m 3770"),
        (lambda lab: (lab.commons.rmdir(), lab.commons.touch()), "not a folder"),
    ],
)
def test_a_folder_in_which_files_could_be_replaced_is_refused(lab, spoil, remedy):
    spoil(lab)
    flags = ("--commons", lab.commons)
    for verb in "wrap", "run":
        done = lab.command_as(ANN, verb, *flags, "--", "echo", "ran", status=2)
        assert done.stdout == "" and remedy in done.stderr and str(lab.commons) in done.stderr
    assert remedy in lab.command_as(ANN, "cdi", *flags, status=2).stderr
    check = commons_check(lab, ANN, *flags, status=1)
    assert check["level"] == "problem" and remedy in check["text"]


def test_an_acl_can_make_a_member_and_roots_link_can_lead_there(lab):
    lab.set_acl("access", guest=0o7)
    link = lab.folder / "link"
    link.symlink_to(f"../{lab.folder.name}/{lab.commons.name}")
    assert lab.command_as(GUEST, "wrap", "--commons", link, *SHOW).stdout == f"{link}\n"


def test_a_folder_on_nfs_is_refused(lab):
    source = "int statfs(const char* path, long* kind) { *kind = 0x6969; return 0; }"
    nfs = lab.folder / "nfs.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", nfs], input=source, text=True, check=True)
    env = {"LD_PRELOAD": nfs, "ASAN_OPTIONS": "verify_asan_link_order=0"}
    done = lab.cli("wrap", "--commons", lab.commons, *SHOW, env=env, status=2)
    assert "each machine's own disk" in done.stderr


def test_top_only_warns_of_a_default_that_it_cannot_use(lab):
    env = {"MOORAGE_OPTIONS": f"--commons '{lab.commons}'"}
    done = lab.command_as(GUEST, "top", "--json", env=env)
    assert json.loads(done.stdout)["workers"] == [] and "join its group" in done.stderr
    lab.command_as(GUEST, "top", "--json", "--commons", lab.commons, status=2)


def test_doctor_tells_a_member_from_a_guest_and_finds_a_crowded_folder(lab):
    def check(user):
        env = {"MOORAGE_OPTIONS": f"--commons '{lab.commons}'"}
        return commons_check(lab, user, env=env, status=None)

    assert check(ANN)["level"] == "ok"
    assert "join its group" in check(GUEST)["text"]
    for number in range(2049):
        (lab.commons / str(number)).touch()
    assert "has 2049 files" in check(ANN)["text"]


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--commons", "/var/lib/it's"], "without quotes"),
        (["--commons", " "], "is empty"),
        (["--commons", "/var/lib/x", "--guard", "off"], "leave out --guard off"),
    ],
)
def test_bad_options_are_refused(cli, flags, remedy):
    assert remedy in cli("wrap", *flags, "true", status=2).stderr
