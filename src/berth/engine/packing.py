"""Which of several places that fit is the one to use up."""

from functools import lru_cache

from berth.engine.gpu_choice import choose_gpus, gpu_slots
from berth.engine.gpu_sets import Ints
from berth.engine.room import Cards, Gpus
from berth.engine.view import Floats, View
from berth.model.gang import GpuAsk, Shape
from berth.model.links import NVLINK
from berth.model.quantity import GIB

_PAIR = GpuAsk(2, link=NVLINK)


class Packer:
    """Take the place that destroys the least worth."""

    def choose(self, cards: Cards, ask: GpuAsk, pods: int) -> tuple[Gpus, ...]:
        return choose_gpus(cards, ask, pods, _worth)

    def loss(self, view: View, shape: Shape, pods: int, rows: Ints) -> Floats:
        """The worth that these pods would destroy on each of `rows`."""
        ask = shape.gpus

        def lost(cards: Cards) -> float:
            if not ask.count:  # CPU that is taken beside an idle GPU may strand it.
                return _worth(cards) + bool(cards.free)
            taken = (gpu for gpus in self.choose(cards, ask, pods) for gpu in gpus)
            return _worth(cards) - _worth(cards.less(ask, taken))

        return view.measure(("loss", ask, pods), lost, rows)


@lru_cache(maxsize=1 << 14)
def _worth(cards: Cards) -> float:
    """Convex in what is free, so that free room gathers on few cards and few nodes."""
    idle = len(cards.idle())
    memory = sum((free / (80 * GIB)) ** 2 for free in cards.free)
    return idle + idle**2 / 200 + memory / 100 + gpu_slots(cards, _PAIR) * _uneven(cards) / 4


def _uneven(cards: Cards) -> bool:
    """Whether it matters which of the board's GPUs stay idle together."""
    links = cards.board.links
    return links is not None and (links.weakest(tuple(range(len(links)))) or NVLINK) < NVLINK
