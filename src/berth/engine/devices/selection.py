"""How many pods a node's cards can take, and which cards they get."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import chain

from berth.engine.devices.free_resources import FreeDevices, Gpus
from berth.engine.devices.link_sets import GRADE_BITS, SetTable, even_grade, gpus_of, mask_of, table_of
from berth.model.gang import PARTS_PER_GPU, DeviceRequest, accepted
from berth.model.links import Link
from berth.model.node_info import Device, NodeDevices
from berth.model.quantity import LARGEST

MOST_SHARES = 256
"""Of one size on one card. Kubelets allow fewer pods than this on a whole node."""

_EXACT_SHARES = 16
"""Linked shares are counted exactly up to this many on a node, and greedily beyond."""


def card_room(cards: FreeDevices, request: DeviceRequest) -> tuple[int, ...]:
    """For each card, how many pods could use it."""
    taken = _bytes_taken(cards.devices, request)
    room = tuple([free // each if each else 0 for free, each in zip(cards.free, taken, strict=True)])
    return room if not room or max(room) <= MOST_SHARES else tuple(min(pods, MOST_SHARES) for pods in room)


@lru_cache(maxsize=4096)
def _bytes_taken(devices: NodeDevices, request: DeviceRequest) -> tuple[int, ...]:
    """Of each card, or 0 where the request cannot have it."""
    usable = _for_shares(devices, request) if request.memory or request.fraction else accepted(devices, request)
    return tuple(request.bytes_on(size) * allowed for size, allowed in zip(devices.sizes, usable, strict=True))


def _for_shares(devices: NodeDevices, request: DeviceRequest) -> tuple[bool, ...]:
    """A share needs a card that Berth chooses and knows the size of, or a part of a card with memory of its own."""

    def will_do(index: int, gpu: Device) -> bool:
        if not gpu.division:
            return devices.picks(index) and gpu.memory > 0
        large_enough = gpu.memory >= max(request.memory, 1) and gpu.part * PARTS_PER_GPU >= request.fraction
        return request.or_instance and large_enough

    allowed = accepted(devices, request)
    return tuple(allowed[index] and will_do(index, gpu) for index, gpu in enumerate(devices.gpus))


@lru_cache(maxsize=4096)
def gpu_slots(cards: FreeDevices, request: DeviceRequest) -> int:
    """How many pods with this request fit at once."""
    if request.per_class:
        return min(gpu_slots(cards, each) for each in request.split())
    room = card_room(cards, request)
    if request.stacks or request.count == 1:
        return sum(room) // request.count
    worst, table = _links(cards, _usable(room))
    if request.link <= worst:
        return _rounds(room, request.count)
    if table is None:
        return 0
    if request.shares:
        return _linked_rounds(room, [gpus_of(mask) for mask in _sets(table, room, request)])
    return table.most_disjoint(_usable(room), request.count, request.link)


def largest_share(cards: FreeDevices) -> tuple[int, int]:
    """In bytes, and as a fraction. No larger one fits on any card."""
    if cards.devices.has_divisions or 1 in cards.devices.sizes or any(gpu.cores for gpu in cards.devices.gpus):
        return LARGEST, PARTS_PER_GPU  # What is free on these is not counted in bytes.
    parts = ((free + 1) * PARTS_PER_GPU // size for free, size in zip(cards.free, cards.devices.sizes, strict=True))
    return max(cards.free, default=0), max(parts, default=0)


def choose_gpus(
    cards: FreeDevices, request: DeviceRequest, pods: int, worth: Callable[[FreeDevices], float]
) -> tuple[Gpus, ...]:
    """The cards for each of `pods` pods, which must fit."""
    if not request.count:
        return ((),) * pods
    if request.per_class:
        parts = (_choose_whole(cards, each, pods) for each in request.split())
        return tuple(tuple(sorted(chain(*some))) for some in zip(*parts, strict=True))
    if not request.shares:
        return _choose_whole(cards, request, pods)
    if request.stacks and (count := request.count) > 1:
        singles = [*chain(*choose_gpus(cards, request._replace(count=1), pods * count, worth))]
        return tuple(tuple(sorted(singles[pod * count :][:count])) for pod in range(pods))
    chosen = []
    for later in reversed(range(pods)):
        gpus = next(
            gpus
            for gpus in _share_choices(cards, request, worth)
            if not later or gpu_slots(cards.less(request, gpus), request) >= later
        )
        chosen.append(gpus)
        cards = cards.less(request, gpus)
    return tuple(chosen)


def extend_gpus(cards: FreeDevices, request: DeviceRequest, needed: set[int]) -> Gpus | None:
    """The best whole cards for one request that include the `needed` ones."""
    usable, required = _usable(card_room(cards, request)), mask_of(needed)
    worst, table = _links(cards, usable)
    if required & ~usable or not len(needed) <= request.count <= usable.bit_count():
        return None
    if table and request.count > 1:
        sets = table.sets(usable, request.count, request.link)
        sets = sets[sets & required == required]
        return gpus_of(int(sets[table.grade[sets].argmax()])) if len(sets) else None
    if request.count > 1 and request.link > worst:
        return None
    return tuple(sorted([*needed, *gpus_of(usable & ~required)][: request.count]))


def link_grade(cards: FreeDevices, chosen: tuple[Gpus, ...]) -> int:
    """Higher is better: the worst pod's links, then those of all the pods together."""
    together = tuple({gpu for gpus in chosen for gpu in gpus})
    worst, table = _links(cards, mask_of(together))

    def grade(gpus: Gpus) -> int:
        if len(distinct := set(gpus)) < 2:
            return 0
        return int(table.grade[mask_of(distinct)]) if table else even_grade(worst, len(distinct))

    # Shares of one card have no link to grade, and must not be spread out for the sake of one.
    distinct = len(together) == sum(map(len, chosen))
    return min(map(grade, chosen)) << GRADE_BITS | (grade(together) if distinct else 0)


def weakest_link(cards: FreeDevices, gpus: Gpus) -> Link:
    """The worst link that a pod on these GPUs can meet, or 0 if that is not known."""
    worst, table = _links(cards, mask := mask_of(set(gpus)))
    return int(table.weakest[mask]) if table else worst


def links_differ(cards: FreeDevices) -> bool:
    """Whether the choice of cards can change a pod's links."""
    return _links(cards)[1] is not None


def _links(cards: FreeDevices, among: int = 0) -> tuple[Link, SetTable | None]:
    """The node's worst link, and the table to choose by if choosing can do better than that."""
    if (links := cards.devices.links) and among >> len(links):  # Some of these devices are not in the table.
        return 0, None
    worst, table = _board_links(cards.devices)
    return worst, None if cards.used_devices_unknown else table


@lru_cache(maxsize=256)
def _board_links(devices: NodeDevices) -> tuple[Link, SetTable | None]:
    links = {link for row in devices.links.rows for link in row if link} if devices.links else set()
    return min(links, default=0), table_of(devices.links) if devices.links and len(links) > 1 else None


def _usable(room: tuple[int, ...]) -> int:
    return mask_of(gpu for gpu, pods in enumerate(room) if pods)


def _sets(table: SetTable, room: tuple[int, ...], request: DeviceRequest) -> list[int]:
    masks: list[int] = table.sets(_usable(room), request.count, request.link).tolist()
    return masks


@lru_cache(maxsize=4096)
def _choose_whole(cards: FreeDevices, request: DeviceRequest, pods: int) -> tuple[Gpus, ...]:
    room = card_room(cards, request)
    _, table = _links(cards, _usable(room))
    if table:
        idle = mask_of(gpu for gpu in cards.idle() if gpu < len(cards.devices.links or ()))
        sets = table.best_disjoint(_usable(room), idle, request.count, request.link, pods)
        return tuple(map(gpus_of, sets))
    smallest_first = sorted(gpus_of(_usable(room)), key=cards.free.__getitem__)
    return tuple(tuple(sorted(smallest_first[pod * request.count :][: request.count])) for pod in range(pods))


def _share_choices(cards: FreeDevices, request: DeviceRequest, worth: Callable[[FreeDevices], float]) -> Iterator[Gpus]:
    """Where one pod's shares could go, best first. One of them leaves room for as many more as can fit."""
    room = card_room(cards, request)
    usable = [gpu for gpu, pods in enumerate(room) if pods]
    _, table = _links(cards, mask_of(usable))
    fullest_first = sorted(usable, key=cards.free.__getitem__)
    if request.count == 1:
        if not table and len(usable) > 1:
            unlike: dict[tuple[int, Device], int] = {}
            for gpu in fullest_first:
                unlike.setdefault((cards.free[gpu], cards.devices.gpus[gpu]), gpu)
            fullest_first = list(unlike.values())
        if len(fullest_first) > 1:
            fullest_first.sort(key=lambda gpu: -worth(cards.less(request, (gpu,))))
        yield from ((gpu,) for gpu in _smaller_cards_first(cards, fullest_first))
    elif table:
        graded = [(-table.grade[mask], gpus_of(mask)) for mask in _sets(table, room, request)]
        graded.sort(key=lambda entry: (entry[0], sum(cards.free[gpu] for gpu in entry[1])))
        yield from (gpus for _, gpus in graded)
    else:
        yield tuple(sorted(fullest_first[: request.count]))
        yield tuple(sorted(sorted(fullest_first, key=room.__getitem__)[-request.count :]))


def _smaller_cards_first(cards: FreeDevices, gpus: list[int]) -> list[int]:
    """A card goes last if a smaller one has less free, since a large share may fit nowhere else."""
    sizes, free = cards.devices.sizes, cards.free
    if len(set(sizes)) == 1:
        return gpus
    return sorted(gpus, key=lambda gpu: any(sizes[other] < sizes[gpu] and free[other] < free[gpu] for other in gpus))


def _rounds(room: tuple[int, ...], size: int) -> int:
    """How often `size` distinct cards can be taken, if any card can go with any other."""
    roomiest_first = sorted(room, reverse=True)
    if size > len(room):
        return 0
    # However roomy they are, the `spared` best cards serve each round only once.
    return min(sum(roomiest_first[spared:]) // (size - spared) for spared in range(size))


def _linked_rounds(room: tuple[int, ...], sets: list[Gpus]) -> int:
    """How often one of `sets` can be taken."""

    def possible(room: tuple[int, ...]) -> list[Gpus]:
        return [gpus for gpus in sets if all(room[gpu] for gpu in gpus)]

    def less(room: tuple[int, ...], gpus: Gpus) -> tuple[int, ...]:
        return tuple(pods - (gpu in gpus) for gpu, pods in enumerate(room))

    @cache
    def exactly(room: tuple[int, ...]) -> int:
        best = 0
        for gpus in possible(room):
            best = max(best, 1 + exactly(less(room, gpus)))
            if best == _rounds(room, len(gpus)):
                break
        return best

    taken = 0
    while (choices := possible(room)) and sum(room[gpu] for gpu in set().union(*choices)) > _EXACT_SHARES:
        room = less(room, max(choices, key=lambda gpus: sorted(room[gpu] for gpu in gpus)))
        taken += 1
    return taken + exactly(room)
