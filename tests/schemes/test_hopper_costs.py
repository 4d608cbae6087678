"""The script that fits the CUDA kernels' cost model."""

import json

import pytest
from click.testing import CliRunner

from schemes.kernels.hopper import costs
from scripts import hopper_costs


def test_the_fit_finds_the_constants_of_a_card_that_is_slower_throughout(tmp_path, monkeypatch):
    for name in ("RATES", "DEQUANTIZED_RATES"):
        monkeypatch.setattr(costs, name, getattr(costs, name))  # The command replaces them.
    monkeypatch.setattr(costs, "COSTS", dict(list(costs.COSTS.items())[2::6]))
    cases = [
        (name, m, n, k, config)
        for name in ("tcq3", "int4", "rfa_rot+int8")
        for m in (1, 16, 256, 2048)
        for n, k in hopper_costs.SIZES[:6]
        for config in [*costs.suitable(hopper_costs.weights_named(name), m), *[None] * (m > 128)]
    ]

    def estimates():
        return [costs.estimate(hopper_costs.weights_named(name), *sizes, 132, config) for name, *sizes, config in cases]

    times, path = [2 * time for time in estimates()], tmp_path / "times.jsonl"
    lines = (
        [*key, 132, type(config).__name__, config, time] for (*key, config), time in zip(cases, times, strict=True)
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    result = CliRunner().invoke(hopper_costs.main, ["fit", str(path)])
    assert estimates() == pytest.approx(times, rel=0.03)
    assert f"RATES = Rates{tuple(costs.RATES)}" in result.output
