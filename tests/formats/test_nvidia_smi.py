import re

import pytest

from berth.formats.encoding import decode
from berth.formats.nvidia_smi import read_links
from berth.model.errors import BadInput

TABLE = """\
\tGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV12\tSYS\tPXB\t0-7,16-23\t0,3-9\t\tN/A
GPU1\tNV12\t X \tPXB\tSYS\t\t\t\tN/A
GPU2\tSYS\tPXB\t X \tPIX\t8-15\t1\t\tN/A
NIC0\tPXB\tSYS\tPIX\t X

Legend:

  X    = Self
  NV#  = Connection traversing a bonded set of # NVLinks

NIC Legend:

  NIC0: mlx5_0
"""
LINKS = [["X", "NV12", "SYS"], ["NV12", "X", "PXB"], ["SYS", "PXB", "X"]]


def switched(size):
    header = "".join(f"\tGPU{gpu}" for gpu in range(size)) + "\tmlx5_0\tmlx5_10\tCPU Affinity\n"
    cells = [["X" if a == b else "NV6" for b in range(size)] for a in range(size)]
    return header + "".join(f"GPU{gpu}\t{' '.join(row)}\tPIX\tSYS\t0-23\n" for gpu, row in enumerate(cells))


def underlined(escape):
    return TABLE.replace("\tGPU0", f"\t{escape}[4mGPU0").replace("NUMA ID", f"NUMA ID{escape}[0m")


PASTES = {
    "raw": TABLE,
    "spaces": TABLE.expandtabs(),
    "non-breaking spaces": TABLE.expandtabs().replace(" ", "\xa0"),
    "no indent": TABLE.lstrip(),
    "ansi": underlined("\x1b"),
    "ansi without escape": underlined(""),
    "ansi spelt out": underlined("^["),
    "prompt and fence": f"```console\nme@gpu0:~$ nvidia-smi topo -m\n{TABLE}me@gpu0:~$\n```\n",
    "quoted": "".join(f"> {line}\n" for line in TABLE.splitlines()),
    "markdown table": TABLE.replace("\t", " | "),
    "names run together": TABLE.replace("GPU0\tGPU1\tGPU2\tNIC0", "GPU0GPU1\tGPU2NIC0"),
    "old driver": TABLE.replace("SYS", "SOC"),
    "pasted twice": TABLE + TABLE,
}


@pytest.mark.parametrize("text", PASTES.values(), ids=PASTES)
def test_any_paste_gives_the_same_links(text):
    assert read_links(text).names() == LINKS


def test_sixteen_gpus_with_two_digit_names():
    graph = read_links(switched(16).replace("GPU9\tGPU10", "GPU9GPU10"))
    assert graph.names()[15] == ["NV6"] * 15 + ["X"]


def test_published_outputs(data):
    files = sorted((data / "topo").glob("*.txt"))
    assert files
    for file in files:
        size = 1 if file.name.startswith("single") else int(re.search(r"(\d+)gpu", file.name)[1])
        assert len(read_links(decode(file.read_bytes()))) == size, file.name


FAULTS = {
    "there is no table": "nvidia-smi: command not found",
    "line 1: row GPU0 has no header": TABLE.partition("\n")[2],
    "row GPU2 is missing;": TABLE.partition("\nGPU2")[0],
    "row GPU1 is missing before row GPU2": re.sub("\nGPU1.*", "", TABLE),
    "row GPU1 appears twice": TABLE.replace("\nGPU2", "\nGPU1"),
    "line 4: row GPU2 ends before column GPU2": TABLE.partition("\t X \tPIX")[0],
    "row GPU2 has no column": TABLE.replace("\tGPU2", ""),
    "the header has GPU2 where GPU1 should be": TABLE.replace("\tGPU1", ""),
    "row GPU0, column GPU1 is 'OK', which is not a link": TABLE.replace("NV12", "OK"),
    "row GPU0, column GPU1 is 'NV0', which is not a link": TABLE.replace("NV12", "NV0"),
    "row GPU0, column GPU0 is 'NV12', but X": TABLE.replace(" X \t", "", 1),
    "row GPU0, column GPU1 is NV4 but row GPU1, column GPU0 is NV12": TABLE.replace("NV12", "NV4", 1),
    "2 different tables": TABLE + switched(2),
    "17 GPUs and the limit is 16": switched(17),
}


@pytest.mark.parametrize(("message", "text"), FAULTS.items(), ids=FAULTS)
def test_damage_is_refused_by_row_and_cell(message, text):
    with pytest.raises(BadInput, match=message):
        read_links(text)


def test_a_table_cut_anywhere_is_whole_or_refused():
    text = switched(12)
    sizes = set()
    for end in range(len(text)):
        try:
            sizes.add(len(read_links(text[:end])))
        except BadInput:
            sizes.add("refused")
    assert sizes == {12, "refused"}
