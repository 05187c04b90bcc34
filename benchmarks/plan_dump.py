"""`berth plan` on what `kubectl get nodes,pods -A` prints for a large cluster, beside a library's load of a tenth."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from textwrap import indent

import yaml

from benchmarks.dump_objects import dump
from benchmarks.harness import pod_manifest, print_table
from benchmarks.plan_speed import measure

_LOADS = {
    "json": ("json.load", "import json, sys; json.load(open(sys.argv[1]))"),
    "yaml": ("yaml.load", "import sys, yaml; yaml.load(open(sys.argv[1]), yaml.CSafeLoader)"),
}


def write_json(path: Path, items: Iterable[dict]) -> None:
    with path.open("w") as file:
        file.write('{\n    "apiVersion": "v1",\n    "items": [')
        for position, item in enumerate(items):
            file.write((",\n" if position else "\n") + indent(json.dumps(item, indent=4, sort_keys=True), " " * 8))
        file.write('\n    ],\n    "kind": "List"\n}\n')


def write_yaml(path: Path, items: Iterable[dict]) -> None:
    with path.open("w") as file:
        file.write("apiVersion: v1\nitems:\n")
        for item in items:  # By way of JSON, or the parts that it shares would be written as aliases.
            yaml.dump([json.loads(json.dumps(item))], file, yaml.CSafeDumper)
        file.write("kind: List\n")


def row(program: str, path: Path, figures: tuple[float, float, float]) -> list[str]:
    wall, cpu, peak = figures
    size = f"{path.stat().st_size / 2**20:.0f} MiB of {path.suffix[1:].upper()}"
    return [size, program, f"{wall:.1f} s", f"{cpu:.1f} s", f"{peak:.0f} MiB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5_000)
    parser.add_argument("--formats", choices=list(_LOADS), nargs="+", default=list(_LOADS))
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        job = Path(directory, "job.json")
        write_json(job, (pod_manifest(f"train-{rank}", 4, {"gang": "train", "gang-size": "8"}) for rank in range(8)))
        for name in options.formats:
            path, write = Path(directory, f"dump.{name}"), write_json if name == "json" else write_yaml
            library, program = _LOADS[name]
            write(path, dump(options.nodes // 10))
            rows.append(row(f"{library}, of a tenth", path, measure("-c", program, path)))
            write(path, dump(options.nodes))
            rows.append(row("berth plan FILE", path, measure("-m", "berth", "plan", path, job)))
            with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
                rows.append(row("berth plan -", path, measure("-m", "berth", "plan", "-", job, stdin=cat.stdout)))
    print_table(
        f"A dump of {options.nodes:,} nodes and their pods", ["Input", "Program", "Wall", "CPU", "Peak memory"], rows
    )


if __name__ == "__main__":
    main()
