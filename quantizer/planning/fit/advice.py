"""What to expect of an allocation, and what another choice would buy."""

from collections.abc import Callable, Sequence

from .allocate import Offer
from .cards import Card
from .deployment import Deployer, Deployment

# From the KL divergences of docs/accuracy.md, which are those of small models. Large ones bear more.
_QUALITY = (
    (5.5, "expect no difference from the source that you could notice"),
    (4.0, "expect answers as good as the source's for nearly every use"),
    (3.0, "expect a small loss, which shows first in code, arithmetic and rare facts"),
    (2.4, "expect a clear loss; a smaller model at 4 bits may do as well"),
    (0.0, "expect a heavy loss; prefer a smaller model or another card"),
)
_ENOUGH_BITS = 5.5

Bits = Callable[[Sequence[Offer]], float]


def quality(bits: float, calibrated: bool) -> str:
    words = next(words for least, words in _QUALITY if bits >= least)
    more = "" if calibrated or bits >= _ENOUGH_BITS else " --calibrate is worth about half a bit."
    return f"At {bits:.2f} bits a weight in the layers, {words}.{more}"


def alternatives(
    deployer: Deployer, cards: tuple[Card, ...], found: Deployment, bits: Bits, has_tower: bool
) -> dict[str, float]:
    """The layers' bits after each change."""
    workload, tried = found.workload, {}
    if workload.kv_bytes > 1:
        tried["--kv-dtype fp8"] = deployer.deploy(cards, workload._replace(kv_bytes=1), found.tp)
    if half := workload.context // 2:
        tried[f"--context {half}"] = deployer.deploy(cards, workload._replace(context=half), found.tp)
    if has_tower:
        tried["--text-only"] = deployer.deploy(cards, workload, found.tp, towers=False)
    tried["one more card"] = deployer.deploy((*cards, cards[-1]), workload)
    return {change: bits(own.chosen) for change, own in tried.items() if not isinstance(own, str) and not own.missing}


def fewer_cards(deployer: Deployer, cards: tuple[Card, ...], found: Deployment, bits: Bits) -> list[str]:
    """A pipeline's stages take turns on a request, so only tensor parallelism speeds one up."""
    left: dict[int, float] = {}
    for count in range(len(cards), 0, -1):
        if isinstance(other := deployer.deploy(cards[:count], found.workload, count), Deployment) and not other.missing:
            left[count] = bits(other.chosen)
    advice = []
    if (count := max(left, default=0)) > found.tp:
        subject = f"With --tp {count}, these cards" if count == len(cards) else f"{count} cards"
        enough = left[count] >= min(4.0, bits(found.chosen) - 0.25)
        advice.append(
            f"{subject} {'are better' if enough else 'are faster, but less accurate'}: they leave "
            f"{left[count]:.2f} bits, and {count} work on each token at once, against {found.tp} here."
        )
    if (count := min((own for own in left if left[own] >= _ENOUGH_BITS), default=len(cards))) < len(cards):
        advice.append(f"{count} of these cards would be enough, at {left[count]:.2f} bits.")
    return advice
