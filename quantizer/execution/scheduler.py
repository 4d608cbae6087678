"""Feeds a pool with batches until all are done."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from .prefetcher import Supply
from .thread_executor import Pool
from .units import Outcome, Unit, batches, batches_in_source_order


def drive(units: Sequence[Unit], pool: Pool, supply: Supply, record: Callable[[list[Outcome]], None]) -> None:
    if supply.remote:
        queue = list(batches_in_source_order(units, pool.batch_weights))
    else:
        queue = list(batches(units, pool.batch_weights, pool.open_shards))
    supply.expect(queue)
    running: dict[Future[Any], list[Unit]] = {}
    finished: SimpleQueue[Future[Any]] = SimpleQueue()

    def collect() -> None:
        future = finished.get()
        if (batch := running.pop(future, None)) is not None:
            record(future.result())
            supply.finish(batch)

    for batch in queue:
        for download in supply.request(batch):
            if not download.done():
                download.add_done_callback(finished.put)
            while not download.done():
                collect()
            download.result()
        while len(running) >= pool.capacity:
            collect()
        future = pool.submit(batch)
        running[future] = batch
        future.add_done_callback(finished.put)
    while running:
        collect()
