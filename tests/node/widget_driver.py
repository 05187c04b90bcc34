"""A DRA driver that tells each container what its claim's allocation says. Run it on the node, with a kubeconfig."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from berth.agent.kubelet import dra_pb2_grpc, registration_pb2_grpc
from berth.agent.kubelet.dra_pb2 import Device, Prepared, PreparedClaims, Unprepared, UnpreparedClaims
from berth.agent.kubelet.registration_pb2 import Empty, PluginInfo
from tests.claiming import DRIVER

SOCKET = Path(f"/var/lib/kubelet/plugins_registry/{DRIVER}.sock")


class Driver(registration_pb2_grpc.RegistrationServicer, dra_pb2_grpc.DRAPluginServicer):
    def GetInfo(self, request, context):
        return PluginInfo(type="DRAPlugin", name=DRIVER, supported_versions=["v1.DRAPlugin"])

    def NotifyRegistrationStatus(self, request, context):
        print(f"{DRIVER} registered: {request.plugin_registered}", flush=True)
        return Empty()

    def NodePrepareResources(self, request, context):
        return PreparedClaims(claims={claim.uid: Prepared(devices=prepare(claim)) for claim in request.claims})

    def NodeUnprepareResources(self, request, context):
        return UnpreparedClaims(claims={claim.uid: Unprepared() for claim in request.claims})


def prepare(claim):
    path = f"/apis/resource.k8s.io/v1/namespaces/{claim.namespace}/resourceclaims/{claim.name}"
    found = subprocess.check_output(["kubectl", f"--kubeconfig={sys.argv[1]}", "get", "--raw", path], timeout=30)
    allocated = json.loads(found)["status"]["allocation"]["devices"]
    for result in (each for each in allocated["results"] if each["driver"] == DRIVER):
        request, name = result["request"], f"{claim.uid}-{result['device']}"
        applies = (each for each in allocated.get("config", ()) if request in each.get("requests", [request]))
        settings = ",".join(f"{each['source']}:{each['opaque']['parameters']['mode']}" for each in applies)
        device = {"name": name, "containerEdits": {"env": [f"WIDGET_{result['device']}={request} {settings}"]}}
        spec = {"cdiVersion": "0.5.0", "kind": f"{DRIVER}/widget", "devices": [device]}
        Path(f"/run/cdi/{name}.json").write_text(json.dumps(spec))
        ids = [f"{DRIVER}/widget={name}"]
        yield Device(
            request_names=[request.partition("/")[0]],
            pool_name=result["pool"],
            device_name=result["device"],
            cdi_device_ids=ids,
        )


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor())
    registration_pb2_grpc.add_RegistrationServicer_to_server(Driver(), server)
    dra_pb2_grpc.add_DRAPluginServicer_to_server(Driver(), server)
    server.add_insecure_port(f"unix:{SOCKET}")
    server.start()
    server.wait_for_termination()
