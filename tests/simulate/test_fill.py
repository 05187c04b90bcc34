import json
import random

import pytest

from berth.model.errors import BadInput
from berth.simulate.fill import berth_policy, fill
from berth.simulate.fill_baselines import POLICIES, Fgd, best_fit
from berth.simulate.job import TraceJob
from berth.simulate.openb import CARD, read_openb_nodes
from berth.simulate.traces import read_trace
from tests.command import berth

NODES = "sn,cpu_milli,memory_mib,gpu,model\n" + "".join(f"n{n},64000,262144,4,{'AB'[n % 4 == 0]}\n" for n in range(40))


def share(name, percent, **fields):
    return TraceJob(str(name), "", 0, 1, 1, gpu_memory=CARD * percent // 100 if percent < 100 else 0, **fields)


@pytest.mark.parametrize("policy", POLICIES.values())
def test_a_mix_that_tiles_the_cards_fills_them_and_no_more(policy):
    assert fill(read_openb_nodes(NODES), [share(0, 50)], policy, 1).at_130 == pytest.approx(100)


def test_a_trace_without_gpus_is_refused():
    with pytest.raises(BadInput, match="too few GPUs"):
        fill(read_openb_nodes(NODES), [TraceJob("a", "", 0, 1, 0)], berth_policy, 1)


def test_worth_keeps_a_scarce_type_for_those_who_name_it():
    rng = random.Random(0)
    trace = [share(n, rng.choice([30, 60, 100]), gpu_types=("B",) * (n % 4 == 0)) for n in range(200)]
    hosts = read_openb_nodes(NODES)
    assert fill(hosts, trace, berth_policy, 1).at_100 > fill(hosts, trace, best_fit, 1).at_100 + 1


def test_the_baselines_are_near_their_published_means(data):
    hosts = read_openb_nodes((data / "openb/openb_node_list_gpu_node.csv").read_text())
    trace = read_trace((data / "openb/openb_pod_list_default.csv").read_text())
    assert fill(hosts, trace, Fgd, 43).at_130 == pytest.approx(95.39, abs=0.3)
    assert fill(hosts, trace, best_fit, 43).at_130 == pytest.approx(93.08, abs=0.3)


def test_the_command(tmp_path):
    (tmp_path / "nodes.csv").write_text(NODES)
    trace = "id,tenant,submit,duration,gpus\na,t,0,1,2\n"
    done = berth("simulate", "-", "--cluster", tmp_path / "nodes.csv", "--fill", "-o", "json", stdin=trace)
    assert {
        name: round(each["at_130"]) for name, each in json.loads(done.stdout)["allocated"].items()
    } == dict.fromkeys(POLICIES, 100)
