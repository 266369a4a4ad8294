import contextlib
import copy
import functools
import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import line
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    MAX_Z,
    TOO_SHORT,
    close,
    model_error,
    tolerated,
    z_chains,
    z_independent,
    z_normal,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from line import MEAN, SD, START, Line, X, Y, bound, regression

import probprim as pp
from probprim import inference
from probprim.inference.storage import archive, trees

V1, V2, V3 = VERSIONS = [Path(__file__).parent / "files" / name for name in ("v1", "v2", "v3")]
FILES = [path for folder in VERSIONS for path in sorted(folder.glob("*.npz"))]
FAMILIES = ["full_rank", "mean_field", "low_rank", "mixture", "flow", "custom"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    line.posterior().save(path := tmp_path_factory.mktemp("saved") / "run.npz")
    return path


@pytest.mark.slow
def test_a_posterior_comes_back_with_dicts_or_with_its_classes(saved):
    whole, plain = line.posterior(), inference.load(saved)
    close(plain.samples["line"], whole.samples["line"]._asdict(), 0)
    assert dict(plain.summary()) == dict(whole.summary()) and repr(plain) == repr(whole)
    for like in ({"line": Line(0, 0)}, whole, bound):
        found = inference.load(saved, like)
        for name in ("samples", "stats", "active", "num_gradients"):
            close(getattr(found, name), getattr(whole, name), 0)
    with model_error("'line'", "a list"):
        inference.load(saved, {"line": [0, 0]})
    with model_error("like has 'lime'"):
        inference.load(saved, {"lime": Line(0, 0)})
    with model_error("like is 3"):
        inference.load(saved, 3)


@pytest.mark.slow
def test_a_loaded_run_is_extended_as_the_fresh_one_is(saved):
    more = inference.resume(regression, num_samples=1000)
    new = more(line.posterior().state, X, Y)
    close(more(inference.load(saved).state, X, Y).samples, new.samples, 0)
    close(more(pickle.loads(pickle.dumps(line.posterior())).state, X, Y).samples, new.samples, 0)
    both = jax.tree.map(lambda *xs: np.hstack(xs), line.posterior().samples, new.samples)
    close(more(inference.load(saved), X, Y).samples, both, 0)
    with model_error("would replace"):
        inference.resume(regression, num_samples=1, checkpoint=saved)(
            inference.load(saved).state, X, Y
        )
    with model_error("lacks no draws"):
        inference.resume(regression, num_samples=None)(new.state, X, Y)
    with model_error("not those of this kernel"):
        inference.resume(regression, num_samples=1, kernel=inference.hmc())(new.state, X, Y)
    with jax.enable_x64(True), model_error("made in float32"):
        more(inference.load(saved), X, Y)


@pytest.mark.parametrize("args", [(X + 1e-6, Y), (X, Y[::-1]), (X, Y, 1.5)])
def test_another_model_or_other_data_are_refused(saved, args):
    with model_error("another model or other data"):
        inference.resume(regression, num_samples=1000)(inference.load(saved), *args)
    with model_error("another model or other data"):
        inference.load(saved, like=functools.partial(regression, *args))


class Walker(NamedTuple):
    position: jax.Array
    inner: dict


@pytest.mark.slow
def test_a_users_kernel_resumes_when_it_is_supplied(tmp_path):
    walk = inference.random_walk()

    def init(key, target, x):
        return Walker(x, {"walk": walk.init(key, target, x), "key": key})

    def step(key, target, state, tuning):
        moved, info = walk.step(key, target, state.inner["walk"], tuning)
        return Walker(moved.position, state.inner | {"walk": moved}), info

    kernel = inference.Kernel(init, step, 0.3)
    with tolerated(*TOO_SHORT):
        first = inference.mcmc(regression, kernel)(KEY, X, Y)
        first.save(tmp_path / "run")
        inference.load(tmp_path / "run").save(tmp_path / "run")
        state, more = (
            inference.load(tmp_path / "run").state,
            functools.partial(inference.resume, regression, num_samples=1000),
        )
        expected = more()(first.state, X, Y).samples
        close(more(kernel=kernel)(state, X, Y).samples, expected, 0)
        close(more()(inference.load(tmp_path / "run", first).state, X, Y).samples, expected, 0)
    with model_error("kernel=kernel"):
        more()(state, X, Y)
    with model_error("the kernel's state"):
        more(kernel=inference.Kernel(walk.init, walk.step, 0.3))(state, X, Y)


@pytest.mark.slow
def test_a_fit_comes_back_and_draws_once_it_has_its_model(tmp_path):
    fit, path = line.fit(), tmp_path / "fit"
    fit.save(path)
    inference.load(path).save(path)
    plain = inference.load(path)
    for name in ("params", "elbo", "khat", "losses", "converged", "num_gradients"):
        close(getattr(plain, name), getattr(fit, name), 0)
    with model_error("like="):
        plain.sample(KEY, 1)
    for like in (fit, bound):
        close(inference.load(path, like).sample(KEY, 4000), fit.sample(KEY, 4000), 0)
    for args in [(X + 1e-6, Y), (X, Y, 1.5)]:
        with model_error("another model"):
            inference.load(path, functools.partial(regression, *args))


@pytest.mark.slow
def test_a_guides_and_a_models_modules_come_back(tmp_path):
    def model(net):
        pp.sample("y", dist.Normal(net(pp.sample("z", dist.Normal())[None])[0]), obs=1.0)

    def guide(net):
        pp.sample("z", dist.Normal(net(jnp.ones(1))[0]))

    def fitted(seed):
        net = eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(seed))
        run = inference.vi(model, inference.custom_guide(guide, net), num_steps=2, model_params=net)
        with tolerated("not converged", "k-hat"):
            return run(KEY)

    fit = fitted(0)
    fit.save(tmp_path / "fit")
    found = inference.load(tmp_path / "fit", like=fitted(1))
    assert eqx.tree_equal((found.params, found.model_params), (fit.params, fit.model_params))
    close(found.log_prob({"z": 0.5}), fit.log_prob({"z": 0.5}), 0)
    assert eqx.tree_equal(
        inference.load(tmp_path / "fit", {"params": fit.params}).params, fit.params
    )


@pytest.mark.slow
def test_an_automatic_fit_comes_back_with_its_models_parameters(tmp_path):
    def model(params):
        pp.sample(
            "y",
            dist.Normal(pp.deterministic("m", pp.sample("z", dist.Normal()) + params["a"])),
            obs=2.0,
        )

    fit = inference.vi(model, model_params={"a": 0.0})(KEY)
    fit.save(tmp_path / "fit")
    for like in (fit, model):
        close(inference.load(tmp_path / "fit", like).sample(KEY, 1), fit.sample(KEY, 1), 0)


def test_several_runs_are_saved_together_and_float64_is_not_rounded(tmp_path):
    both = jax.tree.map(lambda x: np.stack([x, x]), line.posterior())
    both.samples["mean"] = both.samples["mean"].astype(float) + 1e-12
    both.save(tmp_path / "runs")
    found = inference.load(tmp_path / "runs", like=both)
    close(found.samples, both.samples, 0)
    with model_error("several runs"):
        inference.resume(regression, num_samples=1)(found, X, Y)
    with model_error("takes one run"):
        found.to_arviz()


def test_any_tree_of_arrays_survives(tmp_path):
    arrays = [
        np.zeros((0, 3)),
        np.eye(3)[:, :2].T,
        np.ones(2, jnp.bfloat16),
        np.array(1j),
        np.True_,
    ]
    tree = {"a/../b": (arrays, None, ()), "": {3: Line(np.int8(1), {"array": np.arange(2)})}}
    archive.write(tmp_path / "tree", "test", {"tree": tree, "key": KEY})
    with archive.reading(tmp_path / "tree") as (_, fields):
        found = trees.restore(tree, fields["tree"], "the tree")
    assert fields["key"] == KEY and jax.tree.structure(found) == jax.tree.structure(tree)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(tree)):
        assert a.dtype == b.dtype and np.array_equal(a, b)


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch):
    line.posterior().save(path := tmp_path / "run")
    before = path.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        line.posterior().save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    with model_error("not an ordinary file"):
        line.posterior().save(tmp_path)
    with model_error("inside jit"):
        jax.eval_shape(lambda x: x.save(path), line.posterior())


# Files that earlier releases wrote.


def as_documented(path):
    """An independent reader, by the manual's description."""

    def tree(node):
        if isinstance(node, list):
            return list(map(tree, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return members[node["array"]]
        return {k: tree(x) for k, x in node["dict"]} if "dict" in node else (*tree(node["tuple"]),)

    with np.load(path, allow_pickle=False) as members:
        return {k: tree(x) for k, x in json.loads(members["manifest.json"])["fields"].items()}


def name_of(path):
    return f"{path.parent.name}/{path.stem}"


def as_version_2(fields):
    """The fields of a file that was migrated and saved again, put back where they came from."""
    fields = copy.deepcopy(fields)
    if "reparameterization" in fields:
        kind = "transported" if fields["reparameterization"] else "unconstrained"
        assert fields.pop("coordinates") == {"kind": kind, "version": 2}
    if "chains" in fields:
        assert fields.pop("values") is None and fields.pop("probe") is None
        assert fields.pop("is_refined") is False
    return fields


def as_version_1(fields):
    fields = as_version_2(fields)
    fields["data"] = [[name.removeprefix("raw "), digest] for name, digest in fields["data"]]
    assert fields.pop("reparameterization") is None and fields.pop("anchors") is None
    assert fields.pop("angles") == [] and fields.pop("other_mode") is None
    if "chains" not in fields:
        assert fields["probe"].pop("terms") is None
        return fields
    warmup, rewrites = fields["chains"]["warmup"], fields.pop("rewrites")
    own, shared = warmup.pop("own"), warmup.pop("shared")
    assert fields.pop("terms") is None and rewrites == ([] if own else ["sum"])
    assert not fields["kernel"] or fields["kernel"]["options"].pop("integrator", None) is None
    assert fields.pop("labels") == {"axes": [], "columns": []}
    assert not fields.pop("reparameterize") and not warmup.pop("num_diverged").any()
    assert not np.any(fields["kernel_state"].pop("num_spent", 0))
    fields["scouting"] = fields.pop("pilots")
    fields["chains"]["pool"] = shared and shared.pop("own") | shared | {"record": "pool"}
    if own:
        own.pop("record")
        fields["kernel_state"]["averages"] = own
    return fields


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_an_earlier_file_opens_whole(path, tmp_path):
    loaded, fields = inference.load(path), as_documented(path)
    for name in {"samples", "stats", "active", "losses", "num_gradients"} & fields.keys():
        found = getattr(loaded, name)
        found = jax.tree.map(np.asarray, dict(found) if isinstance(found, dict) else found)
        np.testing.assert_equal(found, fields[name])  # Some files have losses that are NaN.
    loaded.save(tmp_path / "again")
    again = as_documented(tmp_path / "again")
    if path == V1 / "gibbs.npz":  # These two were scratch space, which each step wrote anew.
        del fields["kernel_state"]["log_steps"], fields["kernel_state"]["shortfalls"]
    as_saved = {V1: as_version_1, V2: as_version_2, V3: dict}[path.parent]
    np.testing.assert_equal(as_saved(again), fields)


@pytest.mark.parametrize(
    "path",
    [
        *(V1 / f"{name}.npz" for name in ("posterior", "scouting")),
        *(V2 / f"{name}.npz" for name in ("posterior", "pilots")),
        V3 / "posterior.npz",
        pytest.param(V1 / "crowd.npz", marks=pytest.mark.slow),
        pytest.param(V2 / "ensemble.npz", marks=pytest.mark.slow),
    ],
    ids=name_of,
)
def test_an_earlier_run_resumes(path):
    with tolerated("diverged"):
        more = inference.resume(regression, num_samples=1000)(inference.load(path).state, X, Y)
    assert z_normal(np.stack(more.samples["line"], -1), MEAN, SD) < MAX_Z


@pytest.mark.slow
def test_earlier_results_keep_their_transport():
    like = functools.partial(line.groups, line.COUNTS)
    old, fit = (inference.load(V2 / f"{x}.npz", like) for x in ("transported", "fit_transported"))
    with tolerated("diverged"):
        more = inference.resume(line.groups, num_samples=1000)(old.state, line.COUNTS)
    assert more.reparameterization == fit.reparameterization is not None
    draws = more.samples["effect"]
    assert (
        abs(fit.sample(KEY, 4000)["effect"].mean(0) - draws.mean((0, 1))) < 0.2 * draws.std()
    ).all()


def test_an_earlier_fit_in_the_diagonal_form_still_has_its_bound():
    fit = inference.load(V2 / "fit_diagonal.npz", line.products)
    draws = fit.sample(KEY, 2000)
    ratios = jax.vmap(lambda x: pp.log_density(line.products)(x) - fit.log_prob(x))(draws)
    assert fit.reparameterization is not None and abs(ratios.mean() - fit.elbo) < 0.1


def test_a_file_keeps_what_its_model_learnt_from_the_data():
    samples = inference.load(V3 / "centred.npz").samples
    mean = pp.predict(line.centred, expected=True)(KEY, samples, np.array([50.0]))["y"]
    close(mean[..., 0], samples["slope"] * (50 - 3), 1e-4)


def test_an_earlier_file_has_its_labels():
    loaded = inference.load(V2 / "labelled.npz")
    with tolerated(*TOO_SHORT):
        assert list(loaded.summary()) == ["effect[east]", "effect[west]"]
    y = pp.predict(line.by_region)(KEY, loaded.samples, np.array(["west"]))["y"]
    assert z_independent(y.ravel() - loaded.samples["effect"][..., 1].ravel(), 0) < MAX_Z


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("folder", [V1, V2], ids=lambda folder: folder.name)
def test_an_earlier_fit_draws(family, folder):
    like = (bound, inference.custom_guide(line.guide, START)) if family == "custom" else bound
    fit = inference.load(folder / f"fit_{family}.npz", like)
    # The saved ELBO came from other draws, so both have this error. Other parameters would not fit.
    log_weights = np.asarray(fit._fitted.log_weights(jax.random.key(1), 4000))
    assert abs(log_weights.mean() - fit.elbo) < MAX_Z * log_weights.std() / 2000**0.5 + 1e-4


# Bad files.


def members_of(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def written(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


def header(shape, descr="<f4"):
    stream = io.BytesIO()
    fields = {"shape": shape, "descr": descr, "fortran_order": False}
    np.lib.format.write_array_header_1_0(stream, fields)
    return stream.getvalue()


def test_each_kind_of_bad_file_is_named(tmp_path):
    path, source = tmp_path / "bad", V1 / "posterior.npz"
    whole, members = source.read_bytes(), members_of(source)
    size_of_first = whole.index(b"PK\1\2") + 24
    newer = members["manifest.json"].replace(b'"version": 1', b'"version": 4')
    for fragment, content in [
        ("truncated", b""),
        ("truncated", whole[:-30]),
        ("not a saved probprim run", pickle.dumps({})),
        (
            "claims to hold",
            whole[:size_of_first] + b"\xff\xff\xff\x7f" + whole[size_of_first + 4 :],
        ),
    ]:
        path.write_bytes(content)
        with model_error(fragment, "bad"):
            inference.load(path)
    for fragment, changed in [
        ("not a saved probprim run", {"manifest.json": "[]"}),
        ("newer probprim", {"manifest.json": newer}),
        ("damaged", {"manifest.json": "[" * 10**5}),
        ("claims the shape", {"0.npy": header((10**6, 10**6))}),
        ("claims the shape", {"0.npy": header((0, 10**15))}),
        ("not of plain numbers", {"0.npy": header((1,), "|O") + pickle.dumps(0)}),
    ]:
        with model_error(fragment):
            inference.load(written(path, members | changed))
    with model_error("not a saved probprim run"):
        inference.load(written(path, {"x.npy": header((0,))}))
    with model_error("claims to hold"):
        inference.load(written(path, members | {"0.npy": bytes(10**7)}, zipfile.ZIP_DEFLATED))


SOURCES = [V1 / f"{name}.npz" for name in ("posterior", "scouting", "fit_flow", "fit_custom")]
SOURCES += [V2 / f"{name}.npz" for name in ("ensemble", "gibbs", "fit_custom", "particles")]
SOURCES += [V3 / f"{name}.npz" for name in ("posterior", "fit_bounded")]


@pytest.mark.slow
@settings(max_examples=300)
@given(st.sampled_from(SOURCES), st.randoms(use_true_random=True))
def test_damaged_bytes_are_refused_or_change_nothing(tmp_path_factory, source, random):
    content, path = bytearray(source.read_bytes()), tmp_path_factory.getbasetemp() / "bytes"
    # Half of the damage goes to the directory at the end, which no checksum covers.
    at = random.randrange(random.choice([0, content.index(b"PK\1\2")]), len(content))
    removed = random.choice([0, 1, 1, 1, 4, len(content)])
    content[at : at + removed] = random.randbytes(random.choice([0, 1, 1, 1, 4]))
    path.write_bytes(content)
    with contextlib.suppress(pp.ModelError):
        found = inference.load(path)
        np.testing.assert_equal(arrays_of(found), arrays_of(inference.load(source)))


def arrays_of(result):
    return [np.asarray(x) for x in jax.tree.leaves(result) if isinstance(x.dtype, np.dtype)]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


ODD = [None, True, -1, 0, 3, 10**30, 0.5, "", "os.system", "nuts", [], [[]], {}, {"dict": []}]
ODD_ARRAYS = [header(()) + bytes(4), header((2, 0)), header((2, 100, 3), "|b1") + bytes(600)]


@pytest.mark.slow
@settings(max_examples=600)
@given(st.sampled_from(SOURCES), st.randoms(use_true_random=True))
def test_a_forged_file_is_refused_or_usable(tmp_path_factory, source, random):
    members = members_of(source)
    manifest = json.loads(members.pop("manifest.json"))
    node, key = random.choice(list(places(manifest)))
    match random.randrange(4):
        case 0:
            del node[key]
        case 1:
            members[random.choice(list(members))] = random.choice([*ODD_ARRAYS, *members.values()])
        case _:
            node[key] = random.choice(ODD)
    members["manifest.json"] = json.dumps(manifest)
    with contextlib.suppress(pp.ModelError):
        found = inference.load(written(tmp_path_factory.getbasetemp() / "forged", members))
        assert repr(found).startswith(type(found).__name__)
        found._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("name", line.OTHER_KERNELS)
@pytest.mark.parametrize("folder", [V1, V2], ids=lambda folder: folder.name)
def test_earlier_runs_with_discrete_latents_go_on(name, folder):
    old = inference.load(folder / f"{name}.npz", like=functools.partial(line.levels, Y))
    assert old.to_arviz().log_likelihood["y"].shape == (2, 100, 6)
    kernel = None if name == "gibbs" else line.OTHER_KERNELS[name]
    with tolerated(*TOO_SHORT):
        draws = inference.resume(line.levels, num_samples=4000, kernel=kernel)(old, Y).samples
    close(draws["is_on"][:, :100], old.samples["is_on"], 0)
    grid = np.linspace(-4, 4, 400)
    terms = np.exp(-0.5 * (Y[:, None, None] - grid[:, None] - np.arange(2)) ** 2)
    weights = terms.sum(2).prod(0) * np.exp(-0.5 * grid**2)
    assert z_chains(draws["shift"], np.average(grid, weights=weights)) < MAX_Z
