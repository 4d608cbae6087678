"""Spends a budget of bytes where it removes the most error."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from schemes import Scheme


class Offer(NamedTuple):
    size: float
    error: float
    scheme: Scheme | None


def least_size(menus: Sequence[Sequence[Offer]]) -> float:
    return sum(min(offer.size for offer in menu) for menu in menus)


def allocate(menus: Sequence[Sequence[Offer]], budget: float) -> list[Offer]:
    """One offer from each menu. From the smallest, it repeatedly takes the best upgrade per byte that fits."""
    chosen = [min(menu, key=lambda offer: offer[:2]) for menu in menus]
    room = budget - least_size(menus)
    queue: list[tuple[float, int, int]] = []

    def consider(item: int) -> None:
        now = chosen[item]
        upgrades = [
            ((offer.error - now.error) / (offer.size - now.size), item, number)
            for number, offer in enumerate(menus[item])
            if offer.error < now.error and 0 < offer.size - now.size <= room
        ]
        if upgrades:
            heapq.heappush(queue, min(upgrades))

    for item in range(len(menus)):
        consider(item)
    while queue:
        _, item, number = heapq.heappop(queue)
        if (extra := menus[item][number].size - chosen[item].size) <= room:
            chosen[item], room = menus[item][number], room - extra
        consider(item)
    return chosen
