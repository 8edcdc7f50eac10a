"""What `moorage doctor` says of RMM's bridge."""

import json


def test_a_bridge_that_cannot_be_built_is_a_problem(cli, tmp_path):
    (tmp_path / "rmm.py").write_text("raise SystemExit('the working directory was searched')")
    env = {"CXX": "no-such-compiler", "MOORAGE_CACHE_DIR": "cache"}
    done = cli.on("wsl2", "doctor", "--json", env=env, cwd=tmp_path, status=1)
    (check,) = [one for one in json.loads(done.stdout)["checks"] if one["topic"] == "RMM"]
    assert check["level"] == "problem" and "no-such-compiler" in check["text"]
    assert (tmp_path / "cache").is_dir()
