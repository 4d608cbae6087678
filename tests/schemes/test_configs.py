"""The heuristic's choices for cards that are not here."""

import pytest
import torch

from schemes import all_schemes
from schemes.kernels import configs
from schemes.kernels.architectures import ARCHITECTURES
from schemes.kernels.repack import format_of, scheme_key
from scripts.bench_kernels import LARGE, REAL_SIZES


@pytest.mark.parametrize("card", ARCHITECTURES.values(), ids=lambda card: card.name)
def test_a_gemv_has_room_for_its_steps_and_counters_for_its_tiles(card, monkeypatch):
    monkeypatch.setattr(configs, "architecture", lambda device: card)
    monkeypatch.setattr(configs, "vendor", lambda device: "amd" if card.is_amd else "nvidia")
    monkeypatch.setattr(configs, "sm_count", lambda device: 132)
    warps = set()
    for scheme in all_schemes():
        for n, k in (*REAL_SIZES, LARGE, (151936, 4096), (4096, 28672)):
            problem = configs.Problem(format_of(scheme_key(scheme)), n, k, 8)
            if config := configs.gemv_config.__wrapped__(problem, bool(scheme.input_transform), None, torch.bfloat16):
                assert config.is_valid and config == config.fitted(problem.format)
                assert -(-k // (config.block_k * config.split_k)) <= config.block_m
                assert config.split_k == 1 or n / config.block_n <= configs.MAX_SPLIT_K_TILES
                warps.add(config.warps)
    expected = {"sm80": {2, 4, 8}, "sm90": {2, 4, 8}, "sm100": {2}}.get(card.name, {2, 4})
    assert warps == (set() if card.is_amd else expected)
