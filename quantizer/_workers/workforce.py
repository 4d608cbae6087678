"""Picks threads, processes or a cluster."""

from collections.abc import Mapping
from pathlib import Path

from .._options import Options
from .cluster import Cluster
from .crew import Crew, Pool
from .resources import device_kind, shares
from .team import ProcessCrew, Team


class Workforce:
    def __init__(self, options: Options) -> None:
        self._cluster = Cluster(options) if options.ray else None
        self.shares = [] if self._cluster else shares(options)
        kinds = sorted({device_kind(share.device) for share in self.shares})
        self.device_kind = self._cluster.device_kind if self._cluster else " + ".join(kinds)

    def start(self, sources: Mapping[str, Path], folder: Path) -> Pool:
        sources, folder = {file: path.absolute() for file, path in sources.items()}, folder.absolute()
        if self._cluster:
            return self._cluster.team(sources, folder)
        if len(self.shares) == 1:
            return Crew(sources, folder, self.shares[0])
        return Team([ProcessCrew(sources, folder, share) for share in self.shares], owned_shards=False)

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()
