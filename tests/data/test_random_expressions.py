"""Random expressions on a frame have the same value inside a model as outside it."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY
from hypothesis import given, settings
from hypothesis import strategies as st

import probprim as pp

pytestmark = pytest.mark.slow

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": rng.normal(size=6),
        "income": rng.integers(20_000, 90_000, 6),
        "julian": 2459000.5 + rng.random(6) / 3,
        "unix": 1_700_000_000 + rng.integers(0, 50, 6),
        "small": rng.integers(1, 120, 6).astype(np.int8),
        "single": rng.normal(size=6).astype(np.float32),
        "age": pd.array([70, None, 30, 41, 66, 18], "Int64"),
        "is_on": rng.random(6) < 0.5,
        "arm": pd.Categorical(list("tcctct"), list("tc")),
        "town": ["Ely", "Rye", "Ayr"] * 2,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 99, 6), "D"),
    },
    index=[9, 4, 7, 0, 2, 1],
)
# Inside a model, narrow types are widened, so that int8 does not wrap round.
WIDE = FRAME.astype({"small": int, "single": float})
COLUMNS = [f"d.{name}" for name in FRAME.columns[:8]] + [
    "(d.arm == 't')",
    "(d['town'] != 'Ely')",
    "d.arm.cat.codes.astype(int)",
    "d.town.map({'Ely': 1, 'Rye': 5, 'Ayr': 2})",
    "d.day.dt.month",
    "(d.day - d.day.min()).dt.days",
    "d[['x', 'income']].mean(axis=1)",
    "d.sort_values('x').income",
]
OF_ONE = [
    "({0} - {0}.mean())",
    "({0} / {0}.std())",
    "({0} - {0}.iloc[0])",
    "({0} - {0}[0])",
    "({0} ** 2)",
    "({0} * 1000)",
    "({0} // 7)",
    "({0} > 65)",
    "np.log1p(abs({0}))",
    "{0}.cumsum()",
    "{0}.rank()",
    "{0}.diff().fillna(0)",
    "{0}.sort_index()",
    "{0}.to_numpy()",
    "{0}.astype(int)",
    "{0}.groupby(d.town).transform('mean')",
    "({0} * d.town.nunique())",
]
OF_TWO = ["({} + {})", "({} - {})", "({} * {})", "({} < {})", "np.maximum({}, {})"]
OF_TWO += ["np.where(d.is_on, {}, {})", "{}.where(d.x > 0, {})"]
EXPRESSIONS = st.recursive(
    st.sampled_from(COLUMNS),
    lambda inner: (
        st.builds(str.format, st.sampled_from(OF_ONE), inner)
        | st.builds(str.format, st.sampled_from(OF_TWO), inner, inner)
    ),
    max_leaves=4,
)


def outside(text):
    """Its numbers, or None if it has no value or a gap in it."""
    try:
        numbers = np.asarray(eval(text, {"np": np, "d": WIDE}), float)
    except (TypeError, ValueError, AttributeError):
        return None
    return numbers if np.isfinite(numbers).all() else None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=400)
@given(EXPRESSIONS)
def test_inside_is_as_outside(text):
    def model(d):
        x = eval(text, {"np": np, "d": d})
        pp.sample("y", dist.Normal(pp.sample("b", dist.Normal()) * x, 1), obs=np.zeros(6))
        return x

    if (expected := outside(text)) is None:
        return
    try:
        actual = np.asarray(pp.trace(model)(KEY, FRAME).output, float)
    except pp.ModelError as error:
        # Only numbers that float32 would spoil may be refused.
        assert "jax_enable_x64" in str(error) and np.abs(expected).max() > 1e4
        return
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)
