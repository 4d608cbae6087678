"""The trellis codes' Viterbi searches, against each other and against trying every ring."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from schemes import get_scheme
from schemes.codecs.base import Hints
from schemes.codecs.trellis import cpu, gpu, reference
from schemes.codecs.trellis.code import RING, Code
from schemes.codecs.trellis.reference import GRAIN, LARGEST_TARGET

GPU = "cuda" if torch.cuda.is_available() else "cpu"
each_code = pytest.mark.parametrize("code", [get_scheme(f"tcq{bits}").codec.code for bits in (2, 3, 4, 5)], ids=str)
SMALL = Code(2, 6, 0x9691514D)
SMALL_TABLE = torch.tensor([-(-sum((w * 0x9691514D % 2**32).to_bytes(4)) // 4) - 128 for w in range(64)]) * SMALL.level


def small_values(rings):
    return SMALL_TABLE[rings + 4 * rings.roll(-1, -1) + 16 * rings.roll(-2, -1)]


def as_targets(code, levels):
    return (levels.clamp(-LARGEST_TARGET, LARGEST_TARGET) * code.level / GRAIN).round().int() * GRAIN


def awkward_targets(code, length):
    """Ordinary, loud, saturated, zero and constant rings."""
    levels = torch.randn(7, length) * torch.tensor([33, 33, 55, 1e6, 0, 0, 0])[:, None]
    levels[1, 0], levels[5], levels[6] = LARGEST_TARGET, LARGEST_TARGET, -LARGEST_TARGET
    return as_targets(code, levels)


def shorten_rings(monkeypatch, length, seam):
    monkeypatch.setattr(Code, "seam", seam)
    monkeypatch.setattr(reference, "RING", length)
    monkeypatch.setattr(gpu, "RING", length)
    monkeypatch.setattr(gpu, "_RING", type(gpu._RING)(length))


@each_code
def test_numba_gives_the_references_symbols(code):
    targets = awkward_targets(code, RING)
    expected = reference.viterbi(code, targets)
    order = torch.arange(cpu.LANES + 5) % len(targets)
    assert torch.equal(cpu.viterbi(code, targets[order]), expected[order])
    # Both widths of costs took part.
    assert cpu._searched(code, targets, np.uint16)[1][[0, 3]].tolist() == [True, False]


@each_code
def test_numba_settles_close_calls_as_the_reference_does(code):
    targets = as_targets(code, torch.randn(96, RING) * 35)
    assert torch.equal(cpu.viterbi(code, targets), reference.viterbi(code, targets))


@pytest.mark.parametrize("code", [Code(2, 14, 0x9691514D), Code(5, 12, 0x9691514D)], ids=str)
def test_numba_takes_the_most_and_the_fewest_states(code):
    targets = awkward_targets(code, RING)
    assert torch.equal(cpu.viterbi(code, targets), reference.viterbi(code, targets))


@each_code
def test_triton_gives_the_references_symbols(code, monkeypatch):
    if GPU == "cpu":  # The interpreter takes seconds for a whole ring.
        shorten_rings(monkeypatch, 8, 4)
    targets = awkward_targets(code, reference.RING)
    order = torch.arange(len(targets) if GPU == "cpu" else 5001) % len(targets)
    assert torch.equal(gpu.viterbi(code, targets[order].to(GPU)).cpu(), reference.viterbi(code, targets)[order])


@pytest.mark.skipif(GPU != "cpu", reason="a card takes whole rings above")
def test_a_saturated_ring_does_not_outgrow_the_floats():
    targets = awkward_targets(code := get_scheme("tcq5").codec.code, RING)[3:]
    assert torch.equal(gpu.viterbi(code, targets), reference.viterbi(code, targets))


@pytest.mark.skipif(GPU != "cpu", reason="a card takes rings in turn above")
@pytest.mark.parametrize("hip", [None, "7.0"])
def test_a_program_traces_a_ring_while_it_searches_the_next(hip, monkeypatch):
    shorten_rings(monkeypatch, 8, 4)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(gpu, "INTERPRETED", False)
    targets = awkward_targets(code := get_scheme("tcq5").codec.code, 8)[1:5]
    assert torch.equal(gpu.viterbi(code, targets), reference.viterbi(code, targets))


def test_no_ring_through_the_same_seam_is_nearer(monkeypatch):
    shorten_rings(monkeypatch, 8, 4)
    rings = torch.tensor(list(itertools.product(range(4), repeat=8)))
    decoded, targets = small_values(rings), as_targets(SMALL, torch.randn(16, 8) * 33)
    for target, symbols in zip(targets, reference.viterbi(SMALL, targets), strict=True):
        errors = (decoded[(rings[:, :2] == symbols[:2]).all(1)] - target).square().sum(1)
        assert (small_values(symbols.long()) - target).square().sum() == errors.min()


def test_the_seam_is_nearly_the_best_of_all():
    targets, windows = as_targets(SMALL, torch.randn(64, RING) * 33), torch.arange(64)
    # [rings, first state, state], from the first weight on: a window joins its low four bits to its high four.
    costs = torch.eye(16).log().neg().expand(64, 16, 16)
    for target in targets.T:
        errors = (SMALL_TABLE - target[:, None, None]).square()
        costs = (costs[..., windows % 16] + errors).unflatten(2, (16, 4)).amin(3)
    least = costs.diagonal(0, 1, 2).amin(1)
    found = (small_values(reference.viterbi(SMALL, targets).long()) - targets).square().sum(1)
    assert (found >= least).all()
    assert found.sum() < 1.001 * least.sum()


@pytest.mark.parametrize(("bits", "most"), [(2, 0.073), (3, 0.0185), (4, 0.0047), (5, 0.00125)])
def test_gaussian_error(bits, most):
    codec = get_scheme(f"tcq{bits}").codec
    weights = torch.randn(32, 4096, generator=torch.Generator().manual_seed(0))
    tensors = codec.encode(weights.clone(), Hints(torch.ones(4096), None, {}, "cpu"))
    assert 4.0**-bits < (codec.decode(tensors) - weights).square().sum() / weights.square().sum() < most


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx1201 4", "gfx942 2 4", "sm80 4", "sm90 3 4 5"])
def test_the_kernel_compiles_with_no_reduction_across_threads(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.schemes.compile_viterbi", *target.split()]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
