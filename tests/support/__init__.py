import pytest


def sampled(cases, *usual):
    """For `parametrize`: only the usual cases run without `scripts/test.sh --all`."""
    assert all(case in cases for case in usual)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[] if case in usual else pytest.mark.sweep)
        for case in cases
    ]
