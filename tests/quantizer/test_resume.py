"""Whatever stops a run, the same command ends in the unbroken run's bytes."""

import errno
import itertools
import os
import random
import shutil
import signal
import time
from contextlib import closing
from functools import partial

import pytest

from quantizer import Options, QuantizeError, quantize, verify
from quantizer.execution import encoding
from quantizer.execution.process_executor import ExecutorLost, ProcessExecutor
from quantizer.execution.resources import Budget
from quantizer.writer.staging import Staging
from tests.support import sampled
from tests.support.checkpoints import cli, contents, decoder, in_fp8, refused, succeeds, write
from tests.support.forking import finish, start, stop_after

ON_CPU = Options(device="cpu")


@pytest.fixture
def job(tmp_path, out):
    source = write(tmp_path / "source", *in_fp8(*decoder(layers=3, hidden=256, inner=512, experts=8)), shards=3)
    return "--model", source, "--scheme", "rfa_s", "--shard-size", "1MB", "--device", "cpu", "--output", out


def wait_for(path, child):
    while child.is_alive() and not list(path.parent.glob(path.name)):
        time.sleep(0.001)


@pytest.mark.slow
@pytest.mark.parametrize("wanted", sampled([8, 50], 8))
def test_kills_at_random_moments(job, out, wanted):
    child = start(*job)
    wait_for(out / ".partial", child)
    began = time.perf_counter()
    child.join()
    duration, expected, draw, kills = time.perf_counter() - began, contents(out), random.Random(0), 0
    while kills < wanted:
        shutil.rmtree(out)
        while not (out / "config.json").exists() or (out / ".partial" / "run.json").exists():
            child = start(*job)
            wait_for(out / ".partial", child)
            child.join(draw.uniform(0, 1.1 * duration))
            child.kill(), child.join()
            assert child.exitcode in (0, -signal.SIGKILL)
            kills += bool(child.exitcode)
            assert not (out / "config.json").exists() or verify(out).ok
        assert {name: data for name, data in contents(out).items() if ".partial" not in name} == expected


def die_at_rename(number):
    calls, replace = itertools.count(1), os.replace
    os.replace = lambda *paths: os._exit(9) if next(calls) == number else replace(*paths)


@pytest.mark.slow
def test_a_kill_at_each_step_of_replacing_an_output(dense, tmp_path, out):
    expected = contents(quantize(dense, "mxfp4", tmp_path / "expected").output)
    flags = "--model", dense, "--scheme", "mxfp4", "--output", out, "--overwrite"
    for step in itertools.count(1):
        quantize(dense, "rfa", out, options=Options(overwrite=True, shard_size="200kB"))
        if finish(*flags, prepare=partial(die_at_rename, step)) == 0:
            break
        assert not (out / "config.json").exists() or verify(out).ok
        succeeds(*flags)
        assert contents(out) == expected
    assert step > 6


def test_ctrl_c_keeps_the_work_that_is_done(job, tmp_path, out, monkeypatch):
    succeeds(*job[:-1], tmp_path / "expected")
    with monkeypatch.context() as patch:
        first = stop_after(patch, 60, KeyboardInterrupt)
        result = cli(*job)
    assert result.exit_code == 130 and "same command" in result.stderr and not (out / "config.json").exists()
    with next(out.glob(".partial/*/journal")).open("ab") as journal:
        journal.write(b"0badc0de [[torn")
    second = stop_after(monkeypatch, 9999, None)
    assert "continuing" in succeeds(*job).stderr and len(set(first) - set(second)) > 20
    assert contents(out) == contents(tmp_path / "expected")


def test_a_disk_that_fills_midway(job, tmp_path, out, monkeypatch):
    succeeds(*job[:-1], tmp_path / "expected")
    room, pwritev = [sum(map(len, contents(tmp_path / "expected").values())) // 3], os.pwritev

    def filling(descriptor, buffers, offset):
        if room[0] <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        count = pwritev(descriptor, [b"".join(buffers)[: room[0]]], offset)
        room[0] -= count
        return count

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", filling)
        assert "safetensors: No space left on device; free some space" in refused(*job)
    succeeds(*job)
    assert contents(out) == contents(tmp_path / "expected")


def test_free_disk_is_checked_at_the_start(job, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=1000))
    assert "has 1.0 kB free" in refused(*job) and not out.exists()


def test_a_changed_option_or_source_is_noticed(job, out, monkeypatch):
    with monkeypatch.context() as patch:
        stop_after(patch, 10, KeyboardInterrupt)
        cli(*job)
    assert "an option changed" in refused(*job, "--importance", "off")
    os.utime(next(job[1].glob("*.safetensors")), (0, 0))
    assert "the source changed" in refused(*job)
    succeeds(*job, "--overwrite")
    assert verify(out, job[1]).ok


def test_two_runs_cannot_share_a_folder(job, monkeypatch):
    answers, commit = [], Staging.commit

    def intrude(staging):
        with pytest.raises(QuantizeError, match="another run is writing") as caught:
            quantize(job[1], "rfa", job[-1], options=Options(overwrite=True))
        answers.append(caught)
        commit(staging)

    monkeypatch.setattr(Staging, "commit", intrude)
    succeeds(*job)
    assert answers and verify(job[-1]).ok


def test_a_worker_short_of_memory_takes_fewer_rows(dense, tmp_path, out, monkeypatch):
    expected, encode, sizes = (
        contents(quantize(dense, "rfa", tmp_path / "expected", options=ON_CPU).output),
        encoding.encode,
        [],
    )

    def cramped(scheme, rows, *rest):
        sizes.append(rows.numel())
        if rows.numel() > 20_000:
            raise MemoryError
        return encode(scheme, rows, *rest)

    monkeypatch.setattr(encoding, "encode", cramped)
    assert contents(quantize(dense, "rfa", out, options=ON_CPU).output) == expected and min(sizes) < 20_000 < max(sizes)


@pytest.mark.slow
def test_worker_processes_give_the_same_bytes_when_one_dies(job, tmp_path, out, monkeypatch):
    succeeds(*job[:-1], tmp_path / "expected")
    monkeypatch.setattr("quantizer.execution.launcher.budgets", lambda _: [Budget("cpu", 1, 1 << 20)] * 2)
    calls, run = itertools.count(), ProcessExecutor.run

    def fatal(executor, batch):
        if next(calls) == 4:
            for process in executor._process._processes.values():
                process.kill()
        return run(executor, batch)

    monkeypatch.setattr(ProcessExecutor, "run", fatal)
    assert "died; its work is being redone" in succeeds(*job).stderr
    assert contents(out) == contents(tmp_path / "expected")


class Failing:
    """Raises in the worker process, as it reads the batch."""

    def __init__(self, message):
        self.message = message

    def __iter__(self):
        raise RuntimeError(self.message)


@pytest.mark.slow
def test_only_a_gpu_fault_counts_as_a_workers_death(tmp_path):
    with closing(ProcessExecutor({}, tmp_path, Budget("cpu", 1, 1 << 20))) as executor:
        with pytest.raises(RuntimeError, match="shapes differ"):
            executor.run(Failing("shapes differ"))
        with pytest.raises(ExecutorLost, match="illegal memory access"):
            executor.run(Failing("CUDA error: an illegal memory access was encountered"))
