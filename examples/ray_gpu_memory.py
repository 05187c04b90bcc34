"""Ask Ray for GPU memory, on one machine with an NVIDIA GPU: python examples/ray_gpu_memory.py [SIZE]

Six tasks each ask for SIZE, 3GB by default. If PyTorch is installed, each really allocates part of that.
"""

import os
import sys
import time
from importlib.util import find_spec

import ray

import berth.ray
from berth.model.quantity import parse_size
from berth.nvml.discovery import NoNvml, discover

SIZE = sys.argv[1] if len(sys.argv) > 1 else "3GB"


@berth.ray.remote(gpu_memory=SIZE)
def work(size: int) -> str:
    share = ray.get_runtime_context().get_assigned_resources()["GPU"]
    said = f"booked {share:.4f} of GPU {ray.get_gpu_ids()[0]}"
    return f"{said}, {allocate(size)}" if find_spec("torch") else said


def allocate(size: int) -> str:
    import torch

    if not torch.cuda.is_available():
        return "but PyTorch has no CUDA"
    # Ray only counts shares. JAX keeps to its own unasked, and this makes PyTorch do so.
    torch.cuda.set_per_process_memory_fraction(float(os.environ["BERTH_GPU_FRACTION"]))
    tensor = torch.ones(size * 2 // 5, dtype=torch.uint8, device="cuda")  # The CUDA context can take up to half.
    time.sleep(3)
    free, total = torch.cuda.mem_get_info()
    return f"allocated {tensor.numel() / 1e9:.2f} GB, and saw {(total - free) / 1e9:.1f} of {total / 1e9:.1f} GB in use"


def main() -> None:
    try:
        largest = max((card.memory for card in discover().cards), default=0)
    except NoNvml as error:
        sys.exit(f"This example needs a GPU: {error}")
    if largest < (size := parse_size(SIZE)):
        sys.exit(f"No GPU here has {SIZE}, so the tasks would wait for one.")
    ray.init()
    for number, said in enumerate(ray.get([work.remote(size) for _ in range(6)])):
        print(f"Task {number} asked for {SIZE} and {said}")


if __name__ == "__main__":
    main()
