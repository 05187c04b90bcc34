"""Compiles the kubelet's .proto files. After editing one, run `python -m tests.agent.generate_protocol`."""

import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
PACKAGE = Path("berth/agent/kubelet")


def generate(into):
    scripts = Path(sysconfig.get_path("scripts"))
    plugins = [f"--plugin={scripts / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")]
    outputs = [f"--{kind}_out={into}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
    protos = sorted((SOURCE / PACKAGE).glob("*.proto"))
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{SOURCE}", *plugins, *outputs, *protos], check=True)


if __name__ == "__main__":
    generate(SOURCE)
