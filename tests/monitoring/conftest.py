import json
import subprocess

import pytest

from tests import debian


@pytest.fixture
def promtool(tmp_path):
    """Runs the real one, with each document written to a file of its name, and fails if it does."""
    if not debian.is_available():
        pytest.skip("promtool comes from Debian, which needs apt-get and Debian's keyring")
    try:
        program = debian.fetch_programs(["promtool"], ["promtool"]) / "promtool"
    except subprocess.CalledProcessError as error:
        pytest.skip(f"cannot fetch promtool from Debian: {error}")

    def run(*arguments, **documents):
        for name, document in documents.items():
            (tmp_path / name).write_text(json.dumps(document))
        done = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr

    return run
