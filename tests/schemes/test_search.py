"""The numba and Triton searches against the one in plain torch."""

import pytest
import torch

from schemes import all_schemes, get_scheme
from schemes.encoding import Statistics, encode, factorize
from schemes.importance import balance_for

GPU = "cuda" if torch.cuda.is_available() else "cpu"
searched = pytest.mark.parametrize(
    "scheme", [s for s in all_schemes() if s.codec.kind == "scalar"], ids=lambda scheme: scheme.name
)
fast = pytest.mark.parametrize(("backend", "device"), [("cpu", "cpu"), ("gpu", GPU)], ids=["numba", "triton"])


def correlated(columns):
    mixing = torch.randn(columns, columns) * torch.logspace(0, -1.5, columns)[:, None]
    hessian = mixing.T @ mixing
    return hessian / hessian.diagonal().mean() + 0.01 * torch.eye(columns)


def decoded(scheme, weights, statistics, backend, device="cpu", hessian=None):
    moved = Statistics(*(part.to(device) if torch.is_tensor(part) else part for part in statistics))
    ldl = None if hessian is None else factorize(scheme, hessian.to(device), moved)
    return scheme.decode(encode(scheme, weights.to(device, copy=True), moved, ldl, backend).tensors).cpu()


def output_error(error, hessian):
    return float((error @ hessian * error).sum())


@searched
@fast
def test_agrees_with_the_reference(scheme, backend, device):
    weights, importance = torch.distributions.StudentT(4).sample((37, 1152)) * 0.02, torch.rand(1152) + 0.1
    weights[3], weights[5, :64] = 0, 0
    statistics = Statistics(importance, balance_for(importance, weights.square().sum(0)), weights.abs().max())
    ours, expected = (
        decoded(scheme, weights, statistics, backend, device),
        decoded(scheme, weights, statistics, "reference"),
    )
    errors = [output_error(result - weights, importance.diag()) for result in (ours, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)
    assert ((ours - expected).abs() > 1e-6).float().mean() < 0.01


@pytest.mark.parametrize("name", ["rfa_rot", "mxfp4", "nvfp4", "mxfp4_16", "rfi6"])
@fast
def test_ldlq_agrees_with_the_reference_and_lowers_the_output_error(name, backend, device):
    scheme, weights, hessian = get_scheme(name), torch.randn(100, 96) * 0.02, correlated(96)
    plain = Statistics(hessian.diagonal().contiguous())
    ours = output_error(decoded(scheme, weights, plain, backend, device, hessian) - weights, hessian)
    assert ours == pytest.approx(
        output_error(decoded(scheme, weights, plain, "reference", hessian=hessian) - weights, hessian), rel=0.03
    )
    assert ours < 0.5 * output_error(decoded(scheme, weights, plain, "reference") - weights, hessian)


def test_ldlq_reaches_across_blocks_and_reports_its_error():
    scheme, weights, hessian = get_scheme("rfa_rot"), torch.randn(20, 608), correlated(608)
    tensors, row_errors = encode(scheme, weights.clone(), Statistics(), factorize(scheme, hessian, Statistics()))
    error = scheme.decode(tensors) - weights
    torch.testing.assert_close(row_errors, error.norm(dim=1), rtol=1e-3, atol=0)
    assert output_error(error, hessian) < 0.4 * output_error(
        decoded(scheme, weights, Statistics(), "cpu") - weights, hessian
    )


def test_ldlq_over_trellis_tiles_lowers_the_output_error():
    scheme, weights, hessian = get_scheme("tcq3"), torch.randn(128, 192), correlated(192)
    with_ldlq, without = (decoded(scheme, weights, Statistics(), "cpu", hessian=own) for own in (hessian, None))
    assert output_error(with_ldlq - weights, hessian) < 0.5 * output_error(without - weights, hessian)


def test_a_singular_hessian_falls_back_to_the_plain_search():
    scheme, weights = get_scheme("rfa"), torch.randn(8, 64)
    singular = decoded(scheme, weights, Statistics(), "cpu", hessian=torch.ones(64, 64))
    assert torch.equal(singular, decoded(scheme, weights, Statistics(), "cpu"))


@searched
@fast
def test_a_rows_bytes_do_not_depend_on_its_neighbours(scheme, backend, device):
    weights = torch.randn(24, 3 * max(32, scheme.column_alignment))
    statistics = Statistics(amax=weights.abs().max())
    parts = [decoded(scheme, part, statistics, backend, device) for part in weights.split([7, 17])]
    torch.testing.assert_close(
        torch.cat(parts), decoded(scheme, weights, statistics, backend, device), rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("name", ["rfa", "rfa_rot", "nvfp4"])
def test_importance_moves_the_error_to_the_other_columns(name):
    scheme, weights, importance = get_scheme(name), torch.randn(256, 128), torch.ones(128)
    importance[::16] = 100
    guided = Statistics(importance, balance_for(importance, torch.ones(128)))
    errors = [
        output_error(decoded(scheme, weights, g, "cpu") - weights, importance.diag()) for g in (guided, Statistics())
    ]
    assert errors[0] < 0.7 * errors[1]
