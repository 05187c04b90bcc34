import json
import re
import shlex
from collections import Counter

import pytest
import yaml

from berth.importers.hived_convert import import_hived
from berth.model.errors import BadInput
from berth.translate.nodes.topology_levels import parse_levels
from tests.build import loaded, node, plan
from tests.command import berth
from tests.translate.workloads.compat.test_compat import hived

CONFIG = """
webServerAddress: ":30096"
physicalCluster:
  skuTypes:
    DGX-H100: {gpu: 1, cpu: 4, memory: 40Gi}
    CORE: {gpu: 0, cpu: 1, memory: 2Gi}
  cellTypes:
    PAIR: {childCellType: DGX-H100, childCellNumber: 2}
    NODE: {childCellType: PAIR, childCellNumber: 4, isNodeLevel: yes}
    RACK: {childCellType: NODE, childCellNumber: 2}
    ROW: {childCellType: RACK, childCellNumber: 3}
    SERVER: {childCellType: CORE, childCellNumber: 64, isNodeLevel: true}
  physicalCells:
  - cellType: ROW
    cellChildren:
    - cellChildren: [{cellAddress: a}, {cellAddress: d}]
    - cellChildren: [{cellAddress: b}, {cellAddress: e}]
    - {pinnedCellId: Own_Rack, cellChildren: [{cellAddress: c}, {cellAddress: f}]}
  - {cellType: SERVER, cellAddress: s}
virtualClusters:
  VC_1:
    virtualCells:
    - {cellType: ROW.RACK, cellNumber: 1}
    - {cellType: SERVER, cellNumber: 1}
  n:
    virtualCells:
    - {cellType: ROW.RACK.NODE.PAIR, cellNumber: 3}
    pinnedCells:
    - pinnedCellId: Own_Rack
  1e3:
"""


def promised(manifests):
    totals = {each["metadata"]["name"]: Counter() for each in manifests}
    for each in manifests:
        for cell in each["spec"]["guarantees"]:
            totals[each["metadata"]["name"]][cell["gpuType"]] += cell["gpus"] * cell["count"]
    return totals


def test_openpais_wrapper_is_opened():
    services = {"cluster": {"common": {"cluster-id": "pai"}}, "hivedscheduler": {"config": CONFIG}}
    assert import_hived(yaml.safe_dump(services)) == import_hived(CONFIG)


def test_cells_keep_their_shapes_and_the_rest_is_named():
    done = berth("import", "hived", "-", stdin=CONFIG)
    first, second, empty = (each["spec"] for each in yaml.safe_load_all(done.stdout))
    assert done.returncode == 0
    assert first == {
        "namespaces": ["vc-1"],
        "guarantees": [{"gpuType": "H100", "gpus": 16, "within": "subblock", "count": 1}],
        "skus": [
            {"name": "DGX-H100", "gpus": 1, "cpu": "4", "memory": "40Gi"},
            {"name": "CORE", "cpu": "1", "memory": "2Gi"},
        ],
    }
    assert second["guarantees"] == [
        {"gpuType": "H100", "gpus": 2, "within": "node", "count": 3},
        {"gpuType": "H100", "gpus": 16, "nodeSelector": {"berth.dev/pinned-cell": "own-rack"}, "count": 1},
    ]
    assert empty["guarantees"] == []
    named = "'VC_1'", "spec.namespaces", "'CORE' have no GPU", "'PAIR'", "'Own_Rack'", "skuTypes", "webServerAddress"
    assert [words for words in named if words not in done.stderr] == []


def test_following_the_notes_lets_hiveds_pods_run_in_their_cells():
    manifests, notes = import_hived(CONFIG, ["default"])
    labels = {name: {} for name in "abcdef"}
    for command in re.findall("kubectl label nodes (.*)", "\n".join(notes)):
        *nodes, label = shlex.split(command)
        for name in nodes:
            labels[name].update([label.split("=")])
    levels = parse_levels(re.search(r"--levels (\S+)", "\n".join(notes))[1])
    group = {"name": "g", "members": [{"podNumber": 2, "leafCellNumber": 8}]}
    pods = [hived(f"p{n}", virtualCluster="VC_1", leafCellType="DGX-H100", affinityGroup=group) for n in range(2)]
    planned = plan(*(node(name, labels=own) for name, own in labels.items()), *manifests, *pods, levels=levels)
    assert all(each.guaranteed for each in planned.values())
    assert {each.node for each in planned.values()} in ({"a", "d"}, {"b", "e"})


def test_the_api_server_takes_the_output(cluster):
    printed = berth("import", "hived", "-", "-n", "default", stdin=CONFIG).stdout
    created = cluster.kubectl("create", "--dry-run=server", "-o", "name", "-f", "-", stdin=printed)
    assert [line.partition("/")[2] for line in created.split()] == ["vc-1", "n", "1e3"]


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
def test_a_config_map_gives_the_same(dump):
    config_map = {"kind": "ConfigMap", "data": {"policy.cfg": "{not yaml", "hivedscheduler.yaml": CONFIG}}
    listing = {"kind": "List", "items": [{"kind": "Service"}, config_map]}
    assert import_hived(dump(config_map)) == import_hived(dump(listing)) == import_hived(CONFIG)


def test_a_configuration_pasted_from_a_web_page_gives_the_same():
    pasted = "```yaml\n" + CONFIG.replace(": ", ":\xa0") + "```\n"
    assert import_hived(pasted) == import_hived(CONFIG)


def test_the_early_spellings_give_the_same():
    early = CONFIG.replace("skuTypes", "gpuTypes").replace("pinnedCellId", "reservationId")
    assert import_hived(early.replace("pinnedCells", "reservedCells")) == import_hived(CONFIG)


def test_names_in_other_scripts_stay_apart_and_are_found():
    manifests, _ = import_hived(CONFIG.replace("VC_1", "视觉").replace("  n:", "  语音:"), ["default"])
    result = loaded(node("a"), *manifests, hived("p", virtualCluster="语音"))
    assert [each.tenant for each in result.cluster.pods.by_uid.values()] == [manifests[1]["metadata"]["name"]]


def test_promising_more_than_there_is_is_noted():
    assert "92 of 'DGX-H100' are promised, and physicalCells has 48" in (
        import_hived(CONFIG.replace("cellNumber: 3", "cellNumber: 30")).notes
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("childCellType: DGX-H100", "childCellType: ROW", "'PAIR' contains itself"),
        ("childCellNumber: 3", "childCellNumber: 99999999999", "'ROW' would have 1599999999984 devices"),
        ("childCellNumber: 64", "childCellNumber: 0", "'SERVER' would have 0 devices"),
        ("childCellNumber: 3", "childCellNumber: 4", "a 'ROW' has 4, not 3"),
        ("cellNumber: 3", "cellNumber: 99999999999", "the limit is 20000 cells"),
        ("cellNumber: 3", "cellNumber: -1", "is negative"),
        ("cellNumber: 3", "cellNumber: many", "write a whole number"),
        ("ROW.RACK,", "ROW.RAK,", "did you mean 'RACK'"),
        ("ROW.RACK,", "HALL.RACK,", "'HALL' is not in physicalCluster.cellTypes"),
        (", isNodeLevel: yes", "", "'ROW' holds no node"),
        ("isNodeLevel: yes", "isNodelevel: yes", "did you mean 'isNodeLevel'"),
        ("childCellNumber: 3", "childCellNumber: 3, isNodeLevel: true", "a node that holds nodes"),
        ("{cellAddress: a}", "{}", "give its name"),
        ("- pinnedCellId: Own_Rack", "- pinnedCellId: Own-Rack", "did you mean 'Own_Rack'"),
        ("pinnedCells", "pinedCells", "did you mean 'pinnedCells'"),
        ("  n:", "  vc-1:", "would both be vc-1"),
        ("40Gi", "40", "MiB"),
        ("  1e3:\n", "---\nvirtualClusters: {}", "2 HiveD configurations"),
    ],
)
def test_a_mistake_is_named(old, new, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        import_hived(CONFIG.replace(old, new))


def test_a_very_deep_type_is_refused():
    deep = "".join(f"    T{n}: {{childCellType: T{n + 1}, childCellNumber: 1}}\n" for n in range(5000))
    with pytest.raises(BadInput, match="more than 32 levels"):
        import_hived(CONFIG.replace("  cellTypes:\n", f"  cellTypes:\n{deep}"))


PUBLISHED = {
    "config-basic.yaml": {"vc1": {"K80": 4}, "vc2": {"K80": 4 + 4}},
    "config-default.yaml": None,
    "config-design.yaml": {
        "vc1": {"V100": 6 * 16 + 32 + 32 + 32, "CT1": 1},
        "vc2": {"P100": 2 * 8 + 2 * 4, "CT1": 2},
    },
    "feature-hived-config-1.yaml": {"vc1": {"K80": 4}, "vc2": {"K80": 4 + 4}, "default": {"K80": 8}},
    "feature-hived-config-2.yaml": {"vc1": {"K80": 4, "M60": 4}, "default": {"K80": 8}},
    "feature-hived-config-3.yaml": {"vc1": {"K80": 4, "M60": 4}, "default": {"K80": 12}},
    "feature-hived-config-4.yaml": {"vc1": {"K80": 4, "M60": 8}, "default": {"K80": 8}},
}


def test_every_published_configuration(data):
    totals = {}
    for file in (data / "hived").glob("*.yaml"):
        done = berth("import", "hived", file)
        if done.returncode:
            assert (done.returncode, done.stdout) == (2, "")
            assert f"{file}: this has no physicalCluster or virtualClusters" in done.stderr
            totals[file.name] = None
        else:
            manifests = list(yaml.safe_load_all(done.stdout))
            assert len(loaded(*manifests).cluster.tenants.items) == len(manifests)
            totals[file.name] = promised(manifests)
    assert totals == PUBLISHED
