"""Small matrices that are read, encoded and written together."""

import os

import pytest

from quantizer import Options, quantize
from quantizer.execution import worker
from tests.support.checkpoints import contents, decoder, in_fp8, refused, write


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", *in_fp8(*decoder(hidden=256, inner=384, experts=24)), shards=3)


@pytest.mark.parametrize("scheme", ["rfa_rot", "nvfp4"])
def test_microbatches_give_the_bytes_of_single_matrices(source, tmp_path, monkeypatch, scheme):
    sizes, encode, options = [], worker.encode_rows, Options(importance="weights", threads=1)
    monkeypatch.setattr(worker, "encode_rows", lambda some, *rest: sizes.append(len(some)) or encode(some, *rest))
    together = contents(quantize(source, scheme, tmp_path / "together", options=options).output)
    assert max(sizes) > 4
    monkeypatch.setattr(worker, "microbatches", lambda batch, *_: ([unit] for unit in batch))
    assert contents(quantize(source, scheme, tmp_path / "apart", options=options).output) == together


def test_reads_and_writes_that_stop_early_are_continued(source, tmp_path, monkeypatch):
    expected = contents(quantize(source, "rfa", tmp_path / "expected").output)

    def short(call):
        return lambda file, buffers, offset: call(file, [buffers[0], *(b[:999] for b in buffers[1:2])], offset)

    monkeypatch.setattr(os, "preadv", short(os.preadv))
    monkeypatch.setattr(os, "pwritev", short(os.pwritev))
    assert contents(quantize(source, "rfa", tmp_path / "short").output) == expected


def test_a_nan_is_found_in_its_own_matrix(tmp_path, out):
    tensors, config = decoder(experts=24)
    name = next(name for name in tensors if ".1." in name and "experts.17." in name)
    tensors[name][3, 5] = float("nan")
    line = refused("--model", write(tmp_path / "source", tensors, config), "--scheme", "mxfp4_16", "--output", out)
    assert f"{name} holds NaN at [3, 5]" in line
