"""A shell's pod ends by itself when its user has vanished."""

import subprocess

from berth.client.terminal import watchdog


def test_it_lasts_one_more_period_for_a_sign_of_life_and_then_ends(tmp_path):
    (file := tmp_path / "sign of life").touch()

    done = subprocess.run(watchdog(0, str(file)), capture_output=True, text=True, timeout=60)

    assert (done.returncode, file.exists(), len(done.stderr.splitlines())) == (0, False, 1)
