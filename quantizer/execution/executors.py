"""Picks threads, processes or a cluster."""

from collections.abc import Mapping
from pathlib import Path

from quantizer.core.options import Options

from .process_executor import ProcessCrew, Team
from .ray_executor import Cluster
from .resources import Share, device_kind, shares
from .thread_executor import Crew, Pool

_WORTH_PROCESSES = 2 * 10**9  # weights; below that, starting them takes longer than the work
_MOST_PROCESSES = 32
_CROWDED_PIECE = 1 << 19  # Many cores share one cache.


def _in_pairs(share: Share) -> list[Share]:
    """Many threads in one process spend their time handing Python's lock to each other."""
    count = min(-(-share.threads // 2), _MOST_PROCESSES)
    piece = min(share.piece, _CROWDED_PIECE)
    return [Share(share.device, len(range(first, share.threads, count)), piece) for first in range(count)]


class Workforce:
    def __init__(self, options: Options) -> None:
        self._cluster = Cluster(options) if options.ray else None
        self.shares = [] if self._cluster else shares(options)
        kinds = sorted({device_kind(share.device) for share in self.shares})
        self.device_kind = self._cluster.device_kind if self._cluster else " + ".join(kinds)

    def start(self, sources: Mapping[str, Path], folder: Path, weights: int) -> Pool:
        sources, folder = {file: path.absolute() for file, path in sources.items()}, folder.absolute()
        if self._cluster:
            return self._cluster.team(sources, folder)
        crews = (
            _in_pairs(self.shares[0]) if self.shares[0].device == "cpu" and weights > _WORTH_PROCESSES else self.shares
        )
        if len(crews) == 1:
            return Crew(sources, folder, crews[0])
        return Team([ProcessCrew(sources, folder, share) for share in crews], owned_shards=False)

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()
