"""Results that were saved in coordinates which their models no longer have."""

import functools
from pathlib import Path
from unittest import mock

import jax
import line
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    MAX_Z,
    TOO_SHORT,
    close,
    inference_warnings,
    model_error,
    tolerated,
    z_chains,
)
from moved import COUNTS, MODELS, SIZES, bounded, budget, ordered
from numpyro.distributions import transforms
from scipy import stats

import probprim as pp
from probprim import inference
from probprim.inference.sampling import restart
from probprim.inference.sampling.starts import Starts
from probprim.inference.storage import archive, coordinates

V1, V2, V3 = (Path(__file__).parent / "files" / name for name in ("v1", "v2", "v3"))
MISTOOK = "mistook the support of 'shares'"


def saved_again(result, folder, like=None):
    result.save(folder / "again")
    return inference.load(folder / "again", like)


def rewritten(source, path, **changes):
    with archive.reading(source) as (kind, fields):
        archive.write(path, kind, fields | changes)
    return path


def mean_of_least():
    """Integrates the posterior of `bounded` on a grid of the logs of `scale` and `least`."""
    log_scale, edges = np.linspace(-4, 2, 300)[:, None], np.linspace(-3, np.log(SIZES.min()), 2001)
    log_least = (edges[1:] + edges[:-1]) / 2
    prior = stats.norm.pdf(log_scale, -1, 0.5) * stats.norm.pdf(log_least, 0, np.exp(log_scale))
    return np.average(np.exp(log_least), weights=prior.sum(0) * np.exp(2 * len(SIZES) * log_least))


@pytest.mark.slow
@pytest.mark.parametrize("folder", [V1, V2], ids=lambda folder: folder.name)
def test_a_bounded_run_warms_up_again_and_keeps_its_draws(folder, tmp_path):
    old = saved_again(inference.load(folder / "bounded.npz", like=bounded), tmp_path)
    with tolerated("diverged", *TOO_SHORT):
        whole = inference.resume(bounded, num_samples=2000)(old)
    close(whole.samples["least"][:, :100], old.samples["least"], 0)
    new = whole.samples["least"][:, 100:]
    assert z_chains(new, mean_of_least()) < MAX_Z < z_chains(new, 0.97 * mean_of_least())
    # In the old coordinates, nearly every trajectory ended at the wall.
    assert whole.stats["diverging"][:, 100:].mean() < 0.02 < 0.5 < old.stats["diverging"].mean()
    assert saved_again(whole, tmp_path, bounded).state.coordinates.version == coordinates.PRESENT


@pytest.mark.slow
def test_right_draws_of_a_transformed_latent_are_kept():
    old = inference.load(V2 / "ordered.npz", like=ordered)
    with tolerated("diverged"):
        cuts = inference.resume(ordered, num_samples=1000)(old).samples["cuts"]
    close(cuts[:, :100], old.samples["cuts"], 0)
    assert z_chains(cuts[:, 100:], [1.0, 1 + 2 * np.exp(0.125)]) < MAX_Z


@pytest.mark.slow
def test_wrong_draws_are_named_and_left_out(tmp_path):
    with inference_warnings() as texts:
        old = saved_again(inference.load(V2 / "budget.npz", like=budget), tmp_path)
        shares = inference.resume(budget, num_samples=1000)(old).samples["shares"]
    assert len(texts) == 2 and all(MISTOOK in text for text in texts)
    assert abs(old.samples["shares"].sum(-1) - 10).max() > 1 and shares.shape == (2, 1000, 3)
    assert z_chains(shares, 10 * (COUNTS + 1) / (COUNTS + 1).sum()) < MAX_Z


class Shifted(dist.TransformedDistribution):
    def __init__(self, base):
        super().__init__(base, transforms.AffineTransform(1.0, 2.0))


COMPOSED = transforms.ComposeTransform([transforms.AffineTransform(1.0, 2.0)])
SCALED = transforms.AffineTransform(0.0, 2.0)


@pytest.mark.parametrize(
    ("make", "inside", "outside"),
    [
        (lambda: Shifted(dist.HalfNormal()), 2.0, 0.5),
        (lambda: Shifted(dist.HalfNormal()).expand([1]).to_event(), [2.0], [0.5]),
        (lambda: dist.TransformedDistribution(dist.HalfNormal(), COMPOSED), 2.0, 0.5),
        (
            lambda: dist.TransformedDistribution(dist.ZeroSumNormal(1, (2,)), SCALED),
            [1, -1],
            [1, 1],
        ),
    ],
    ids=["subclass", "wrapped", "composed", "zero_sum"],
)
def test_format_2_gave_each_value_the_density_that_numpyro_does(make, inside, outside):
    model = pp.freeze(lambda: pp.sample("x", make()))()
    target = coordinates.target_in(2, model, 0)
    rows = np.array([inside, outside], float)
    with numpyro.validation_enabled(False):
        close(jax.vmap(target.log_density)(rows.reshape(2, -1)), jax.vmap(make().log_prob)(rows))
    earlier = coordinates.meaning_in(2, model)
    assert coordinates.wrong_sites(model, earlier, {"x": rows}) == ["x"]
    assert coordinates.wrong_sites(model, earlier, {"x": rows[[0, 0]]}) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [V1 / "fit_bounded.npz", *(V2 / f"fit_{name}.npz" for name in MODELS)],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_an_earlier_fit_is_the_distribution_that_it_was(path, tmp_path):
    model = MODELS[path.stem.removeprefix("fit_")]
    with inference_warnings() as texts:
        fit = saved_again(inference.load(path, like=model), tmp_path, model)
    assert [MISTOOK in text for text in texts] == [True, True] * (model is budget)
    if path.parent == V2:  # The file has a draw that the release made.
        drawn = jax.tree.map(lambda x: x[0], dict(fit.sample(KEY, 1)))
        close(drawn, inference.load(path)._fitted.probe["values"], 1e-4)
    chosen = fit.resample(KEY, 400)
    if model is bounded:
        assert chosen["least"].max() <= SIZES.min() < fit.sample(KEY, 4000)["least"].max()
    else:  # The coordinates were the values themselves.
        ((name, values),) = chosen.items()
        expected = stats.norm.logpdf(values[0], *fit.params).sum()
        close(fit.log_prob({name: values[0]}), expected, 1e-4)
    with model_error("fit the model again"):
        fit.transport(fit.params.loc)


def test_an_earlier_fit_whose_coordinates_have_not_moved_is_still_a_bijection():
    fit = inference.load(V2 / "fit_full_rank.npz", like=line.bound)
    close(fit.transport(np.zeros(3))[0], fit.params.loc)


@pytest.mark.slow
def test_other_models_are_still_refused():
    def wider():
        steps = [transforms.OrderedTransform(), transforms.AffineTransform(1.0, 2.0)]
        pp.sample("cuts", dist.TransformedDistribution(dist.Normal().expand([2]), steps))

    for name in ("ordered", "fit_ordered"):
        with model_error("another model"):
            inference.load(V2 / f"{name}.npz", like=wider)
    with model_error("another model"):
        inference.load(V2 / "bounded.npz", like=functools.partial(bounded, 2.1))
    with model_error("another model"):
        inference.resume(wider, num_samples=1)(inference.load(V2 / "ordered.npz"))


def test_a_new_warm_up_cannot_begin_under_jit():
    with model_error("outside jit"):
        jax.eval_shape(inference.resume(budget, num_samples=1), inference.load(V2 / "budget.npz"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("bounded", bounded),
        ("budget", budget),
        ("transported", functools.partial(line.groups, line.COUNTS)),
    ],
)
def test_the_present_coordinates_are_those_of_their_version(name, model):
    """If this fails, raise `coordinates.PRESENT`, or write an unreleased version's files again."""
    state = inference.load(V3 / f"{name}.npz").state
    assert state.coordinates.version == coordinates.PRESENT
    assert restart.review(state, None, pp.freeze(model)()).is_exact


@pytest.mark.slow
def test_a_run_goes_on_from_its_values_whatever_its_coordinates_were(tmp_path):
    old = inference.load(V3 / "posterior.npz")
    later = {"coordinates": {"kind": "unknown", "version": 99}, "position": np.ones((2, 3), "f4")}
    path = rewritten(V3 / "posterior.npz", tmp_path / "run", **later)
    resume = functools.partial(inference.resume(line.regression, num_samples=1000), x=line.X)
    starts = mock.patch("probprim.inference.sampling.mcmc.Starts", wraps=Starts)
    with starts as spy:
        whole = resume(inference.load(path, like=line.bound), y=line.Y)
    given = spy.call_args.args[5]
    close(given["line"]._asdict(), jax.tree.map(lambda x: x[:, -1], old.samples["line"]))
    assert whole.samples["mean"].shape == (2, 1100, 6)
    assert z_chains(np.stack(whole.samples["line"], -1), line.MEAN) < MAX_Z
    for changes in ({"y": line.Y[::-1]}, {"y": line.Y, "prior_sd": 1.5}):
        with model_error("another model or other data"):
            resume(inference.load(path), **changes)


@pytest.mark.slow
def test_the_values_of_a_run_identify_a_model_whose_discrete_latents_are_summed(tmp_path):
    with tolerated("diverged", *TOO_SHORT):
        run = inference.mcmc(line.levels, num_chains=1, num_warmup=20, num_samples=20)(KEY, line.Y)
    run.save(tmp_path / "run")
    later = {"coordinates": {"kind": "unknown", "version": 99}, "position": np.ones((1, 1), "f4")}
    state = inference.load(rewritten(tmp_path / "run", tmp_path / "run", **later)).state
    found = restart.review(state, None, pp.freeze(line.levels)(line.Y))
    assert not found.is_exact
    close(found.values["shift"], run.samples["shift"][:, -1])


def test_a_fit_in_later_coordinates_keeps_its_parameters_but_cannot_draw(tmp_path):
    later = {"kind": "unconstrained", "version": 99}
    path = rewritten(V3 / "fit_full_rank.npz", tmp_path / "fit", coordinates=later)
    close(inference.load(path).params, inference.load(V3 / "fit_full_rank.npz", line.bound).params)
    with model_error("newer probprim"):
        inference.load(path, like=line.bound)
