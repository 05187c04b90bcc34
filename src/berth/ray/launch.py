"""`ray start`, once for each kind of card in this machine, with the cards' size as a label."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from berth.model.errors import BadInput, quoted
from berth.model.machine import DiscoveredGpu
from berth.model.quantity import MIB
from berth.nvml.discovery import NoNvml, discover
from berth.ray.arguments import Arguments, read_arguments, share_out
from berth.ray.machine import VISIBLE, visible_cards, whole_card_mib
from berth.ray.nodes import CARD_LABEL, SIZE_LABEL, TYPE_LABEL
from berth.ray.request import ACCELERATOR

_RAY_START = sys.executable, "-P", "-m", "ray.scripts.scripts", "start"
_STARTED = b"Ray runtime started"

_AUTOSCALED = "RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_RESOURCES"
"""An autoscaler sets these, and takes each of its machines to be one node."""

Say: TypeAlias = Callable[[str], None]


class Start(NamedTuple):
    """One run of `ray start`."""

    words: list[str]
    variables: dict[str, str]


def plan_starts(words: Sequence[str], environment: Mapping[str, str], say: Say) -> list[Start]:
    whole = read_arguments(words)
    try:
        machine = discover().cards
    except NoNvml as error:
        say(f"starting Ray as it is, with no GPU memory label: {error}")
        return [Start(list(words), {})]
    visible = visible_cards(machine, environment)
    if not visible or whole.options.get("num-gpus") == 0:
        say("starting Ray as it is, with no GPU memory label: it is given no whole NVIDIA GPU")
        return [Start(list(words), {})]
    if not (cards := _usable(visible, whole.options.get("num-gpus"), say)):
        say("starting Ray with no GPUs")
        return [Start((whole | {"num-gpus": 0}).words(), {})]

    given = whole.file_labels() | whole.labels()
    as_one = SIZE_LABEL in given or any(name in environment for name in _AUTOSCALED)
    kinds = [cards] if as_one else _by_kind(cards)
    parts = share_out(whole, list(map(len, kinds))) if len(kinds) > 1 else [whole]
    starts = []
    for part, kind in zip(parts, kinds, strict=True):
        labels = _labels_of(kind, whole_card_mib(kind, machine, environment)) | given
        _describe(kind, labels, machine[0], say)
        starts.append(Start(_labelled(part, len(kind), labels, given).words(), _visible_devices(kind, machine)))
    return starts


def run_starts(starts: Sequence[Start], say: Say) -> int:
    """The exit status. With one node this process becomes Ray's, and so takes its signals."""
    if len(starts) == 1:
        os.execve(sys.executable, [*_RAY_START, *starts[0].words], os.environ | starts[0].variables)
    if "--block" in starts[0].words:
        return _run_together(starts)
    for done, start in enumerate(starts):
        if status := subprocess.call([*_RAY_START, *start.words], env=os.environ | start.variables):
            if done:
                say(f"{done} of this machine's {len(starts)} Ray nodes started, and are still running")
            return _as_exit_status(status)
    return 0


def _usable(visible: Sequence[DiscoveredGpu], wanted: int | None, say: Say) -> list[DiscoveredGpu]:
    if wanted is not None and not 0 <= wanted <= len(visible):
        raise BadInput(f"--num-gpus={wanted}, but Ray can see {len(visible)} here; give 0 to {len(visible)}")
    for card in visible:
        if card.fault:
            say(f"GPU {card.index} is left out: it {card.fault}")
    return [card for card in visible if not card.fault][:wanted]


def _by_kind(cards: Sequence[DiscoveredGpu]) -> list[list[DiscoveredGpu]]:
    kinds: dict[tuple[int, str], list[DiscoveredGpu]] = {}
    for card in cards:
        kinds.setdefault((card.memory // MIB, card.model), []).append(card)
    return list(kinds.values())


def _labels_of(cards: Sequence[DiscoveredGpu], card_mib: int) -> dict[str, str]:
    types = set(map(_accelerator_type, cards))
    labels = {SIZE_LABEL: str(min(card.memory for card in cards) // MIB or ""), TYPE_LABEL: ""}
    labels[CARD_LABEL] = str(card_mib or "")
    if len(types) == 1:
        labels[TYPE_LABEL] = types.pop()
    return {key: value for key, value in labels.items() if value}


def _accelerator_type(card: DiscoveredGpu) -> str:
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    return NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(card.model.replace("-", " ")) or ""


def _labelled(part: Arguments, gpus: int, labels: Mapping[str, str], given: Mapping[str, str]) -> Arguments:
    own = {key: value for key, value in labels.items() if key not in given}
    typed = {ACCELERATOR + own[TYPE_LABEL]: 1} if TYPE_LABEL in own else {}
    return part | {
        "num-gpus": gpus,
        "labels": ",".join(f"{key}={value}" for key, value in (own | part.labels()).items()),
        "resources": json.dumps(part.resources() | typed),
    }


def _visible_devices(cards: Sequence[DiscoveredGpu], machine: Sequence[DiscoveredGpu]) -> dict[str, str]:
    """The value of CUDA_VISIBLE_DEVICES. Many libraries need indices, but CUDA's do not always match NVML's."""
    by_number = not any(card.fault for card in machine)
    names = (str(card.index) if by_number else card.uuid for card in cards)
    return {VISIBLE: ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _describe(cards: Sequence[DiscoveredGpu], labels: Mapping[str, str], first: DiscoveredGpu, say: Say) -> None:
    which = f"a Ray node for GPU {','.join(str(card.index) for card in cards)}"
    if SIZE_LABEL not in labels:
        say(f"{which}, whose memory NVML does not tell; give it with --labels={SIZE_LABEL}=MIB")
        return
    size, smallest = str(labels[SIZE_LABEL]), min(card.memory for card in cards) // MIB
    if not (size.isascii() and size.isdecimal() and 0 < int(size) <= (smallest or 10**7 - 1)):
        limit = f", at most the smallest card's {smallest}" if smallest else ""
        raise BadInput(f"the label {SIZE_LABEL} is {quoted(size)}; give a number of MiB{limit}")
    say(f"{which}, with {size} MiB each")
    if (stray := _accelerator_type(first)) and stray != labels.get(TYPE_LABEL, stray):
        say(f"Ray adds GPU 0's type, {stray}, to that node too; without gpu_memory, choose by the label {TYPE_LABEL}")


def _run_together(starts: Sequence[Start]) -> int:
    """Until a signal comes or one node ends, and then end them all."""
    events: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # None for a node that is up, else an exit status.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _frame: events.put(-number))
    nodes = []
    try:
        # One at a time, since nodes that start together pick the same names for their sockets.
        for start in starts:
            environment = os.environ | start.variables
            nodes.append(subprocess.Popen([*_RAY_START, *start.words], env=environment, stdout=subprocess.PIPE))
            threading.Thread(target=_relay, args=(nodes[-1], events), daemon=True).start()
            threading.Thread(target=lambda node: events.put(node.wait()), args=(nodes[-1],), daemon=True).start()
            if (status := events.get()) is not None:
                return _as_exit_status(status)
        return _as_exit_status(events.get() or 0)
    finally:
        for node in reversed(nodes):
            node.terminate()
            node.wait()


def _relay(node: "subprocess.Popen[bytes]", events: "queue.SimpleQueue[int | None]") -> None:
    started = False
    for line in node.stdout or ():
        with suppress(OSError):  # The node must not block on its output because nobody reads ours.
            os.write(sys.stdout.fileno(), line)
        if not started and (started := _STARTED in line):
            events.put(None)


def _as_exit_status(status: int) -> int:
    return 128 - status if status < 0 else status
