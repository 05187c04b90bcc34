"""Which files `--workdir` sends."""

import io
import random
import subprocess
import tarfile

import pytest

from berth.client.workdir import pack
from berth.model.errors import BadInput


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(directory, *words):
    subprocess.run(["git", "-C", directory, *words], check=True, capture_output=True)


def sent(directory):
    with tarfile.open(fileobj=io.BytesIO(pack(directory))) as archive:
        return {each.name: each for each in archive}


@pytest.mark.parametrize("is_repository", [True, False])
def test_what_git_ignores_stays_behind(tmp_path, is_repository):
    code = {".gitignore": ".env\n*.pt\n!keep.pt", "lib/.gitignore": "/out", "keep.pt": "", "out": "", "a b\né.py": ""}
    write(tmp_path, code | {".env": "", "big.pt": "", "lib/out/x": "", "inner/m.py": ""})
    git(tmp_path / "inner", "init")
    if is_repository:
        git(tmp_path, "init")

    assert sent(tmp_path).keys() == {*code, "inner/m.py"}


def test_the_rules_of_the_repository_above_count_and_a_deleted_file_is_no_error(tmp_path):
    write(tmp_path, {".gitignore": ".env", "sub/.env": "", "sub/run.sh": "", "sub/gone": ""})
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    (tmp_path / "sub/gone").unlink()
    (tmp_path / "sub/run.sh").chmod(0o700)

    assert {name: each.mode for name, each in sent(tmp_path / "sub").items()} == {"run.sh": 0o755}


def test_a_link_is_not_followed(tmp_path):
    write(tmp_path, {"private/key": "hunter2", "code/a": ""})
    (tmp_path / "code/file").symlink_to("../private/key")
    (tmp_path / "code/directory").symlink_to("../private")

    assert {name: each.issym() for name, each in sent(tmp_path / "code").items()} == {
        "a": False,
        "directory": True,
        "file": True,
    }


def test_past_the_limit_the_largest_files_are_named(tmp_path):
    for name, size in {"a.py": 10, "data.bin": 2_000_000, "model.bin": 3_000_000}.items():
        (tmp_path / name).write_bytes(random.Random(size).randbytes(size))

    with pytest.raises(BadInput, match=r"limit of 4 MB.* 'model.bin' \(3.0 MB\), 'data.bin' \(2.0 MB\)"):
        pack(tmp_path)


def test_a_directory_with_nothing_to_send_is_a_mistake(tmp_path):
    write(tmp_path, {".gitignore": "*", "a.py": ""})
    with pytest.raises(BadInput, match="no files"):
        pack(tmp_path)
