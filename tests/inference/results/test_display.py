import dataclasses
from pathlib import Path
from xml.etree import ElementTree

import jax
import line
import numpy as np
import numpyro.distributions as dist
from helpers import KEY, close, compilations, model_error, tolerated
from jax import lax

import probprim as pp
from probprim import inference
from probprim.inference.results.summary import summarize

NAME = "<script>alert('$x$ & y')</script>"


def shown(result):
    """The text of each element, as a browser would show it."""
    page = ElementTree.fromstring(result._repr_html_())
    assert {x.tag for x in page.iter()} <= {
        *["div", "p", "b", "table", "thead", "tbody", "tr", "th", "td"]
    }
    return [x.text for x in page.iter() if x.text]


def renamed(posterior, **samples):
    state = dataclasses.replace(posterior.state, site_order=tuple(samples))
    active = dict.fromkeys(samples, np.ones((4, 1000), bool))
    return dataclasses.replace(posterior, samples=samples, active=active, state=state)


def test_a_trace_lists_its_sites():
    def model():
        pp.sample(NAME, dist.Normal(), obs=np.arange(1000.0) / 1000)
        pp.factor("weight", -2.0)
        lax.cond(False, lambda: pp.sample("unused", dist.Normal()), lambda: 0.0)

    run = pp.trace(model)(KEY)
    assert {NAME, "observed", "(1000,)", "0, 0.001, 0.002, 0.003, ...", "-2", "inactive"} <= {
        *shown(run)
    }
    assert NAME in repr(run) and repr(run).count("\n") == 4
    assert f"{run.log_density:.4g}" in repr(run)
    texts = []
    abstract = jax.eval_shape(lambda run: texts.append(repr(run)) or run, run)
    for text in (texts[0], repr(abstract), repr(jax.tree.map(np.shape, run))):
        assert "weight" in text


def test_a_posterior_shows_its_summary_and_its_warnings_without_raising_them():
    whole = line.posterior()
    assert repr(whole) == "Posterior(4 x 1000 draws of line, part/spare, mean)"
    with compilations() as compiled:
        assert set(shown(whole.summary())) < set(shown(whole))
    assert compiled == []
    apart = renamed(
        whole, **{NAME: np.asarray(whole.samples["part/spare"]) + np.arange(4)[:, None]}
    )
    assert NAME in shown(apart) and any("R-hat is" in text for text in shown(apart))
    assert jax.eval_shape(lambda x: x, whole)._repr_html_() is None


def test_large_results_stay_compact():
    draws = np.broadcast_to(line.posterior().samples["part/spare"][..., None], (4, 1000, 10**5))
    large = renamed(line.posterior(), **{f"x{i}": draws for i in range(100)})
    assert len(repr(large)) < 100 and "and 90 more" in repr(large)
    assert "x0[19]" in shown(large) and "x0[20]" not in shown(large)
    table = summarize({"x": draws[:1, :, :70]}, {"x": np.array(True)}, 0, independent=True)
    assert "10 more rows" in shown(table)[-1] and len(table.to_dataframe()) == 70


def test_a_summary_converts_to_a_dataframe():
    summary = line.posterior().summary()
    frame = summary.to_dataframe()
    assert frame.to_dict("index") == dict(summary) and list(frame.index) == list(summary)
    close(frame.loc["line.slope", "mean"], line.posterior().samples["line"].slope.mean())


def test_a_fit_shows_its_diagnostics():
    fit = inference.load(Path(__file__).parents[1] / "storage/files/v1/fit_full_rank.npz")
    fit = dataclasses.replace(fit, converged=np.False_, _if_unconverged=NAME)
    assert {f"{fit.elbo:.2f}", "no", f"The fit has not converged. {NAME}"} <= {*shown(fit)}


def test_a_long_summary_is_cut_with_each_site_and_the_worst_row_in_view():
    draws = np.random.default_rng(0).normal(size=(4, 1000, 300))
    draws[0, :, 217] += 3
    with tolerated("many[217]"):
        summary = renamed(line.posterior(), many=draws, last=draws[..., 0]).summary()
    rows = [row.split()[0] for row in repr(summary).splitlines()[1:]]
    assert len(rows) == 61 and {"many[0]", "many[217]", "last"} <= set(rows)
    assert "241 more rows" in repr(summary) and "many[217]" in shown(summary)
    assert len(summary) == len(summary.to_string().splitlines()) - 1 == 301
    assert summary.to_dataframe().loc["many[217]"].to_dict() == summary["many[217]"]


def test_a_summary_of_some_sites():
    assert list(line.posterior().summary("line")) == ["line.slope", "line.offset"]
    assert next(iter(line.posterior().summary(["part/spare", "line"]))) == "part/spare"
    with model_error("'lime'", "line"):
        line.posterior().summary("lime")
