"""Training that loses nothing to an eviction, and little to a crash.

    berth submit train --image pytorch/pytorch --gpus 8 --nodes 2 --max-restarts 3 --workdir examples \
        --volume checkpoints:/checkpoints -- torchrun checkpoint.py /checkpoints/train.pt

It runs on CPUs too. docs/guides/checkpoints.md says why each part is there.
"""

import argparse
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint", type=Path, help="on a volume that every rank can read")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=50)
    options = parser.parse_args()

    # The handler only takes note, since the signal can come in the middle of a step.
    evicted = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: evicted.set())

    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.5), 0
    if options.checkpoint.exists():
        state = torch.load(options.checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} starts at step {step}", flush=True)

    while step < options.steps:
        batch = torch.randn(8, 4, generator=torch.manual_seed(step * dist.get_world_size() + dist.get_rank())).to(
            device
        )
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
        optimizer.step()
        time.sleep(0.02)  # As a real model would take.
        step += 1

        # The ranks get their signals at different moments, or only one gets any, so they agree on when to stop.
        dist.all_reduce(stop := torch.tensor(int(evicted.is_set()), device=device), dist.ReduceOp.MAX)
        if stop or step % options.save_every == 0 or step == options.steps:
            save(options.checkpoint, {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
        if stop:
            return 128 + signal.SIGTERM  # With 0, Kubernetes would count this rank as finished.
    print(f"finished with weights {model.module.weight.tolist()}", flush=True)
    dist.destroy_process_group()
    return 0


def save(path: Path, state: dict) -> None:
    if dist.get_rank() == 0:
        torch.save(state, unfinished := path.with_suffix(".part"))
        unfinished.replace(path)  # A crash leaves the old checkpoint or the new one, and never half of one.
        print(f"saved step {state['step']}", flush=True)
    dist.barrier()


if __name__ == "__main__":
    sys.exit(main())
