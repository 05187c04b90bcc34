"""The credentials and command lines of a control plane that keeps to loopback."""

import json
import socket
from contextlib import ExitStack
from pathlib import Path

from berth.serving.certificates import Authority, signing_key

LOOPBACK = "127.0.0.1"
CONTEXT = "berth-sandbox"
"""In the kubeconfig, the name of the cluster, the administrator and their context."""

_DRA_FEATURES = (
    "PartitionableDevices",
    "ConsumableCapacity",
    "DeviceTaints",
    "DeviceBindingConditions",
    "ExtendedResource",
)
FEATURE_GATES = ",".join(f"DRA{feature}=true" for feature in _DRA_FEATURES)
"""Kubernetes 1.36 has these on by default."""


def configure(binaries: Path, data: Path, kubeconfig: Path) -> dict[str, list[str]]:
    """Write keys under `data` and an administrator's kubeconfig, and return each program's command."""
    api_port, etcd_port, peer_port = free_ports(3)
    etcd_url, peer_url = f"https://{LOOPBACK}:{etcd_port}", f"https://{LOOPBACK}:{peer_port}"

    def write(name: str, content: bytes) -> Path:
        return write_private(data / name, content)

    authority = Authority("berth-sandbox")
    server, admin = authority.server("sandbox", LOOPBACK), authority.client("admin", "system:masters")
    ca = write("ca.crt", authority.certificate)
    server_cert, server_key = write("server.crt", server.certificate), write("server.key", server.key)
    admin_cert, admin_key = write("admin.crt", admin.certificate), write("admin.key", admin.key)
    # An authority of its own, or any client could pass for the API server to an aggregated API.
    proxy_authority = Authority("berth-sandbox-proxy")
    proxy = proxy_authority.client("front-proxy", "berth")
    token_key = write("tokens.key", signing_key())

    cluster = {"server": f"https://{LOOPBACK}:{api_port}", "certificate-authority": str(ca)}
    user = {"client-certificate": str(admin_cert), "client-key": str(admin_key)}
    write_private(kubeconfig, _kubeconfig(cluster, user))

    controller = {"kubeconfig": kubeconfig, "leader-elect": "false", "secure-port": 0}
    controller |= {"feature-gates": FEATURE_GATES, "kube-api-qps": 200, "kube-api-burst": 400}
    flags: dict[str, dict[str, object]] = {
        "etcd": {
            "data-dir": data / "etcd",
            "unsafe-no-fsync": "true",
            "listen-client-urls": etcd_url,
            "advertise-client-urls": etcd_url,
            "listen-peer-urls": peer_url,
            "initial-advertise-peer-urls": peer_url,
            "initial-cluster": f"default={peer_url}",
            "enable-grpc-gateway": "false",
            # Loopback is open to every user of the machine, so both ports ask for a certificate.
            "cert-file": server_cert,
            "key-file": server_key,
            "trusted-ca-file": ca,
            "client-cert-auth": "true",
            "peer-cert-file": server_cert,
            "peer-key-file": server_key,
            "peer-trusted-ca-file": ca,
            "peer-client-cert-auth": "true",
        },
        "kube-apiserver": {
            "etcd-servers": etcd_url,
            "etcd-cafile": ca,
            "etcd-certfile": admin_cert,
            "etcd-keyfile": admin_key,
            "bind-address": LOOPBACK,
            "secure-port": api_port,
            "advertise-address": LOOPBACK,
            # A Service may not lead to loopback, so the `kubernetes` Service is left without endpoints.
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/16",
            "tls-cert-file": server_cert,
            "tls-private-key-file": server_key,
            "client-ca-file": ca,
            "requestheader-client-ca-file": write("proxy-ca.crt", proxy_authority.certificate),
            "requestheader-allowed-names": "front-proxy",
            "requestheader-username-headers": "X-Remote-User",
            "requestheader-group-headers": "X-Remote-Group",
            "requestheader-extra-headers-prefix": "X-Remote-Extra-",
            "proxy-client-cert-file": write("proxy.crt", proxy.certificate),
            "proxy-client-key-file": write("proxy.key", proxy.key),
            "kubelet-client-certificate": admin_cert,
            "kubelet-client-key": admin_key,
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": token_key,
            "service-account-signing-key-file": token_key,
            "allow-privileged": "true",
            "feature-gates": FEATURE_GATES,
            "runtime-config": "resource.k8s.io/v1alpha3=true",  # For DeviceTaintRules.
            # It taints each new node as not ready, and only the node lifecycle controller lifts that.
            "disable-admission-plugins": "TaintNodesByCondition",
        },
        "kube-controller-manager": {
            **controller,
            # Simulated nodes send no heartbeats, and that controller would mark them unreachable.
            "controllers": "*,-node-lifecycle-controller",
            "root-ca-file": ca,
            "service-account-private-key-file": token_key,
            # It creates this directory, by default under /usr.
            "flex-volume-plugin-dir": data / "volume-plugins",
        },
        "kube-scheduler": {**controller},
    }
    return {
        program: [str(binaries / program), *(f"--{flag}={value}" for flag, value in values.items())]
        for program, values in flags.items()
    }


def _kubeconfig(cluster: dict[str, str], user: dict[str, str]) -> bytes:
    name = CONTEXT
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    }
    return json.dumps(config, indent=2, ensure_ascii=False).encode()


def write_private(path: Path, content: bytes) -> Path:
    path.touch(mode=0o600)
    path.write_bytes(content)
    return path


def free_ports(count: int) -> list[int]:
    """Unused ports. Each is left in TIME_WAIT, so for a minute Linux gives it only to a server that names it."""
    with ExitStack() as held:  # All at once, or the kernel could offer one port twice.
        listeners = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        for listener in listeners:
            with socket.create_connection(listener.getsockname()):
                listener.accept()[0].close()
        return [listener.getsockname()[1] for listener in listeners]
