"""`berth plan` on what kubectl prints for a whole cluster."""

import json
import tracemalloc

import pytest

from benchmarks.dump_objects import dump
from benchmarks.harness import pod_manifest
from benchmarks.plan_dump import write_json, write_yaml
from berth.cli import files
from berth.model.errors import BadInput
from berth.plan.files import read_entries
from tests.command import berth

WRITERS = pytest.mark.parametrize("write", [write_json, write_yaml])


@WRITERS
def test_a_piped_dump_of_several_pieces_leaves_the_room_that_its_pods_do(write, tmp_path):
    write(path := tmp_path / "dump", [*dump(25), *(pod_manifest(f"new-{n}", 4, {}) for n in range(26))])
    planned = json.loads(berth("plan", "-", "-o", "json", stdin=path.read_bytes()).stdout)["pods"]
    assert sorted(str(pod["node"]) for pod in planned) == sorted(["None", *(f"n{n}" for n in range(25))])


@WRITERS
@pytest.mark.parametrize(
    ("spec", "message"), [({"priority": "high"}, "spec.priority: found text"), ({"nodeNam": "a"}, "spec: 'nodeNam'")]
)
def test_a_fault_in_a_dump_names_the_file_and_the_object(write, spec, message, tmp_path):
    items = list(dump(1))
    items[-1]["spec"] |= spec
    write(path := tmp_path / "dump", items)
    with pytest.raises(BadInput, match=f"^dump: Pod default/server-0: {message}"):
        read_entries([("dump", files.stream_text(str(path)))], [], "default")


def test_little_is_kept_of_each_node_and_its_pods(tmp_path):
    write_json(path := tmp_path / "dump", dump(30))
    text = path.read_text()
    tracemalloc.start()
    try:
        entries = read_entries([("dump", text)], [], "default")
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(entries) == 30 * 6
    assert kept < len(text) / 3


def test_input_past_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_STREAMED_BYTES", 2**22)
    (path := tmp_path / "dump").write_text("kind: [\n" * 2**20)
    with path.open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        for name in (str(path), "-"):
            with pytest.raises(BadInput, match=f"^{files.display_name(name)}: this is larger than the limit of 4 MiB"):
                files.stream_text(name)
