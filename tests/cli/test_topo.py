import json
import os
import subprocess
import sys

import pytest

from tests.command import berth

PAIRS = """\
\tGPU0\tGPU1\tGPU2\tGPU3\tCPU Affinity
GPU0\t X \tPHB\tSOC\tNV2\t0-11
GPU1\tPHB\t X \tNV1\tSOC\t0-11
GPU2\tSOC\tNV1\t X \tPHB\t0-11
GPU3\tNV2\tSOC\tPHB\t X \t0-11
"""
DRAWING = """\
GPU   0   1   2   3
  0   . PHB SYS NV2
  1 PHB   . NV1 SYS
  2 SYS NV1   . PHB
  3 NV2 SYS PHB   .

Links, closest first:
  NV2   2 bonded NVLinks
  NV1   one NVLink
  PHB   PCIe, through a CPU's host bridge
  SYS   PCIe, then across NUMA nodes

Best 2 GPUs: 0,3 (weakest link NV2)
"""
TOPO = [sys.executable, "-m", "berth", "topo"]


def refusal(result):
    assert (result.returncode, result.stdout) == (2, "")
    [message] = result.stderr.splitlines()
    return message


def test_draws_a_piped_table():
    result = berth("topo", stdin=PAIRS)
    assert (result.returncode, result.stdout) == (0, DRAWING)


def test_json_from_a_file_that_powershell_wrote(tmp_path):
    file = tmp_path / "topo.txt"
    file.write_text("GPU0 GPU1\nGPU0 X NV2\nGPU1 NV2 X\n", encoding="utf-16", newline="\r\n")
    result = berth("topo", file, "-o", "json")
    assert json.loads(result.stdout) == {"gpus": 2, "links": [["X", "NV2"], ["NV2", "X"]]}


def test_json_has_the_best_set_when_asked():
    assert json.loads(berth("topo", "-", "--gpus", 2, "-o", "json", stdin=PAIRS).stdout)["best"] == [0, 3]


def test_one_gpu_has_no_links():
    assert berth("topo", stdin="\tGPU0\tCPU Affinity\nGPU0\t X \t0-7\n").stdout.startswith("1 GPU")


@pytest.mark.parametrize("size", [0, 5])
def test_a_set_must_fit_the_node(size):
    assert "from 1 to 4" in refusal(berth("topo", "--gpus", size, stdin=PAIRS))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "there is no table"),
        (b"\x1f\x8b\x08\0\0\0", "binary"),
        (b" " * 2**21, "limit of 1 MiB"),
        (PAIRS.replace("NV1", "?").encode(), "line 3: row GPU1, column GPU2"),
    ],
    ids=["missing", "empty", "binary", "huge", "damaged"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    file = tmp_path / "topo.txt"
    if content is not None:
        file.write_bytes(content)
    message = refusal(berth("topo", file))
    assert message.startswith(f"berth: {file}: ")
    assert cause in message


def test_a_directory_is_refused(tmp_path):
    assert "is a directory" in refusal(berth("topo", tmp_path))


def test_a_pipe_is_limited_too():
    assert "standard input: this is larger" in refusal(berth("topo", stdin=b" " * 2**21))


def test_at_a_terminal_it_says_what_to_pipe_instead_of_waiting():
    keyboard, terminal = os.openpty()
    with open(keyboard, "rb"), open(terminal, "rb") as stdin:
        result = subprocess.run(TOPO, stdin=stdin, capture_output=True, text=True)
    assert "nvidia-smi topo -m | berth topo" in refusal(result)


@pytest.mark.parametrize("output", ["text", "json"])
def test_a_reader_that_leaves_early_is_no_error(output):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout:
        result = subprocess.run([*TOPO, "-o", output], input=PAIRS, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (0, "")
