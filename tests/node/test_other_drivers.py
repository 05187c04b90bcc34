"""Another driver, on the real kubelet, receives what Berth allocated."""

import re
import sys

from tests.claiming import DRIVER, opaque, template, using, widget_class, widget_slice
from tests.node import widget_driver
from tests.node.node import container, pod


def widgets_of(node, name):
    return dict(re.findall(r"^WIDGET_(\w+)=(.*)$", node.kubectl("exec", name, "--", "env"), re.MULTILINE))


def test_a_driver_gets_the_devices_and_configuration_of_a_claim_and_of_an_extended_resource(node, gpus):
    def numbered(name, number):
        expression = f"device.attributes['{DRIVER}'].number == {number}"
        return {"name": name, "deviceClassName": DRIVER, "selectors": [{"cel": {"expression": expression}}]}

    log = node.start("driver", sys.executable, "-m", widget_driver.__name__, node.kubeconfig)
    try:
        node.wait(lambda: "registered: True" in log.read_text(), timeout=60)
        requests = [{"name": "r", "firstAvailable": [numbered("missing", 7), numbered("there", 0)]}]
        config = [{"requests": [f"r/{name}"], **opaque(mode=name)} for name in ("missing", "there")]
        node.apply(widget_class(config=[opaque(mode="usual")]), widget_slice(node.name, 2))
        node.apply(template("widget", {"devices": {"requests": requests, "config": config}}))

        node.apply(pod("both", spec=using(templates=["widget"], main=container(gpus=2))))
        assert len(gpus.held_by("both")["both"]) == 2
        assert widgets_of(node, "both") == {"w0": "r/there FromClass:usual,FromClaim:there"}

        node.apply(pod("plain", spec=using(widgets=1, main=container())))
        node.wait_until_running("plain")
        assert widgets_of(node, "plain") == {"w1": "container-0-request-0 FromClass:usual"}

        node.kubectl("delete", "pods", "--all")
        node.wait(lambda: not node.get("resourceclaims"))
    finally:
        node.kill("driver")
        node.run("rm", "--force", widget_driver.SOCKET)
