"""A node that NVIDIA's device plugin has served."""

import json
import sys

from berth.translate.objects.names import GPU
from tests.node import stock_plugin
from tests.node.gpus import Gpus
from tests.node.node import pod

CHECKPOINT = f"{stock_plugin.DIRECTORY}/kubelet_internal_checkpoint"


def test_the_agent_refuses_and_says_why_until_its_advice_is_followed(node, tmp_path):
    gpus = Gpus(node, tmp_path)
    node.start("stock plugin", sys.executable, stock_plugin.__file__)
    try:
        node.wait(lambda: GPU in node.get("node", node.name)["status"]["capacity"])
        node.kill("stock plugin")
        node.run("rm", f"{stock_plugin.DIRECTORY}/{stock_plugin.SOCKET}")

        gpus.start_agent()
        refusal = gpus.condition()
        assert (refusal["status"], refusal["reason"]) == ("False", "StockDevicePlugin")
        for words in ("its entries in the kubelet's checkpoint", "in the Node's capacity", f"delete {CHECKPOINT}"):
            assert words in refusal["message"]
        assert node.get("resourceslices") == []
    finally:  # The tests that follow need a clean node too.
        node.run("rm", "--force", CHECKPOINT)
        with gpus.registering():
            node.restart_kubelet()
        removal = {"status": {"capacity": {GPU: None}, "allocatable": {GPU: None}}}
        node.kubectl("patch", "node", node.name, "--subresource=status", "--patch", json.dumps(removal))

    node.wait(lambda: gpus.offered() == list(range(8)))
    node.start_webhook()
    node.start_berth()
    node.apply(pod("first", 2))
    assert len(gpus.held_by("first")["first"]) == 2
