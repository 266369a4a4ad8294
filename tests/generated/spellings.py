"""Writes a model of `language.py` as a JAX function, in the ways that users write one."""

import contextlib
import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib import control_flow
from numpyro.distributions import transforms

import probprim as pp

from .language import (
    CORRELATION,
    DEGREES_OF_FREEDOM,
    FAMILIES,
    MULTINOMIAL_TRIALS,
    Const,
    Previous,
    Read,
    leaves,
    union,
    without_columns,
)

# By library, the choices for the fields of a `Spelling`. The first of each is the plainest.
ROWS = {
    "probprim": ("whole", "vmap", "plate", "scan", "loop", "map"),
    "numpyro": ("whole", "scan", "loop"),
}
SHAPINGS = {
    "probprim": ("implicit", "broadcast", "sample_shape", "expand", "event", "vmap"),
    "numpyro": ("implicit", "plates", "sample_shape", "expand", "event"),
}
MASKINGS = {"probprim": ("method", "keyword", "masked array"), "numpyro": ("method", "handler")}
LOOKUPS = ("plain", "index", "one hot", "where", "branch")
DATA = ("argument", "closure")
HIDDEN_PREDICTORS = ("numbers", "nan")


def _mixture(spelling, weights, locs, scale):
    shape = jnp.broadcast_shapes(jnp.shape(weights), jnp.shape(locs), (*jnp.shape(scale), 1))
    choice, locs = dist.Categorical(jnp.broadcast_to(weights, shape)), jnp.broadcast_to(locs, shape)
    if spelling.lookup == "index":
        return dist.MixtureGeneral(
            choice, [dist.Normal(x, scale) for x in jnp.unstack(locs, axis=-1)]
        )
    return dist.MixtureSameFamily(choice, dist.Normal(locs, jnp.asarray(scale)[..., None]))


def _multivariate(spelling, locs, scale):
    correlation = CORRELATION + (1 - CORRELATION) * np.eye(locs.shape[-1])
    scale = jnp.asarray(scale)[..., None, None]
    if spelling.lookup == "index":
        return dist.MultivariateNormal(locs, scale**2 * correlation)
    return dist.MultivariateNormal(locs, scale_tril=scale * np.linalg.cholesky(correlation))


def _base_distribution(family, spelling, columns, parameters):
    special = {
        "StudentT": functools.partial(dist.StudentT, DEGREES_OF_FREEDOM),
        "NormalMixture": functools.partial(_mixture, spelling),
        "NegativeBinomial": dist.NegativeBinomial2,
        "Binomial": lambda p, trials: dist.Binomial(trials, p),
        "Multinomial": functools.partial(dist.Multinomial, MULTINOMIAL_TRIALS),
        "ZeroSumNormal": lambda scale: dist.ZeroSumNormal(scale, (columns,)),
        "OrderedNormal": lambda locs: dist.TransformedDistribution(
            dist.Normal(locs, 0.5).to_event(1), transforms.OrderedTransform()
        ),
        "MultivariateNormal": functools.partial(_multivariate, spelling),
        "GaussianRandomWalk": lambda scale: dist.GaussianRandomWalk(scale, columns),
    }
    return (special.get(family) or getattr(dist, family))(*parameters)


_ELEMENTWISE = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "exp": jnp.exp,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
}


def _align(x, axes, wanted):
    """Returns an array with these axes in a shape that broadcasts against the wanted axes."""
    return x[:, None] if (axes, wanted) == ("r", "rc") else x


class _Writer:
    """Makes sites: with all their axes, or without the rows when it stands inside one row."""

    def __init__(self, spelt, arrays, is_in_row=False, suffix=""):
        self.model, self.spelling, self.keys = spelt.model, spelt.spelling, spelt.keys
        self.arrays, self.is_in_row, self.suffix = dict(arrays), is_in_row, suffix

    def live(self, axes):
        return axes.replace("r", "") if self.is_in_row else axes

    def evaluate(self, expression, wanted):
        return _align(self._evaluate(expression), self.live(expression.axes), self.live(wanted))

    def _evaluate(self, expression):
        if isinstance(expression, Const):
            return self.arrays[self.keys[repr(expression)]] if expression.axes else expression.value
        if isinstance(expression, Read):
            return self.arrays[expression.name]
        if isinstance(expression, Previous):
            return self.arrays[f"previous {expression.name}"]
        if expression.function == "take":
            return self._take(*expression.operands, expression.axes)
        axes = union(*(operand.axes for operand in expression.operands))
        operands = [self.evaluate(operand, axes) for operand in expression.operands]
        if expression.function != "dot":
            return _ELEMENTWISE[expression.function](*operands)
        if self.spelling.lookup == "plain" and jnp.ndim(operands[1]) == 1:
            return jnp.asarray(operands[0]) @ operands[1]
        return jnp.sum(operands[0] * operands[1], -1)

    def _take(self, source, index, axes):
        table, chosen = jnp.asarray(self._evaluate(source)), self.evaluate(index, axes)
        columns = range(self.model.columns)
        if self.spelling.lookup in ("plain", "index") and table.ndim == 1:
            return table[chosen] if self.spelling.lookup == "plain" else jnp.take(table, chosen)
        if table.ndim == 2 and self.live(axes) == "rc":
            table = table[:, None]
        if self.spelling.lookup == "one hot":
            return (jax.nn.one_hot(chosen, len(columns), dtype=table.dtype) * table).sum(-1)
        if self.spelling.lookup == "where":
            picked = table[..., 0]
            for j in columns[1:]:
                picked = jnp.where(chosen == j, table[..., j], picked)
            return picked
        chosen = jnp.broadcast_to(chosen, self.model.shape(self.live(axes)))
        table = jnp.broadcast_to(table, (*chosen.shape, len(columns)))
        return jnp.take_along_axis(table, chosen[..., None], -1)[..., 0]

    def make(self, site):
        """Makes the site, in the two branches of a `cond` if the spelling and a parent allow it."""
        parents = map(self.model.site, sorted(site.parents))
        flags = [x.name for x in parents if x.family == "Bernoulli" and not self.live(x.axes)]
        if self.spelling.lookup != "branch" or not flags:
            self.arrays[site.name] = self._make(site)
            return

        def branch(flag, _):
            writer = copy.copy(self)
            writer.arrays = self.arrays | {flags[0]: flag}
            return writer._make(site)

        cond = jax.lax.cond if self.spelling.library == "probprim" else control_flow.cond
        branches = (functools.partial(branch, flag) for flag in (1, 0))
        self.arrays[site.name] = cond(self.arrays[flags[0]] == 1, *branches, None)

    def _make(self, site):
        batch = self.live(site.batch_axes)
        is_vector = [kind.endswith("[]") for kind in FAMILIES[site.family].parameters]
        is_vector += [site.is_vector] * len(site.affine or ())
        inputs = []
        for expression, has_event in zip([*site.parameters, *(site.affine or ())], is_vector):
            axes = self.live(expression.axes)
            event = self.model.shape("c") if has_event and "c" in axes else ()
            inputs.append((self._evaluate(expression), without_columns(axes) if event else axes))
        mask = (None, "")
        if site.mask is not None:
            mask = (self._evaluate(site.mask), self.live(site.mask.axes))
        data = (self.arrays.get(f"observed {site.name}"), batch if site.is_observed else "")
        return self._map(site, batch, [*inputs, mask, data])

    def _map(self, site, batch, inputs):
        """`inputs` has the parameters, the mask and the observation, each with its batch axes."""
        if self.spelling.shaping != "vmap" or not batch:
            return self._sample(site, batch, inputs)
        mapped = [i for i, (_, axes) in enumerate(inputs) if batch[0] in axes]

        def lane(*slices):
            sliced = {i: (x, inputs[i][1][1:]) for i, x in zip(mapped, slices)}
            return self._map(site, batch[1:], [sliced.get(i, x) for i, x in enumerate(inputs)])

        size = self.model.shape(batch)[0]
        return jax.vmap(lane, axis_size=size)(*(inputs[i][0] for i in mapped))

    def _distribution(self, site, parameters):
        count = len(site.parameters)
        d = _base_distribution(site.family, self.spelling, self.model.columns, parameters[:count])
        if site.affine is None:
            return d
        shape = jnp.broadcast_shapes(d.shape(), *map(jnp.shape, parameters[count:]))
        batch_shape = shape[: len(shape) - d.event_dim]
        shift, factor = parameters[count:]
        affine = transforms.AffineTransform(shift, factor)
        if self.spelling.lookup == "index":
            pieces = [
                transforms.AffineTransform(0.0, factor),
                transforms.AffineTransform(shift, 1.0),
            ]
            affine = transforms.ComposeTransform(pieces)
        return dist.TransformedDistribution(d.expand(batch_shape), affine)

    def _sample(self, site, batch, inputs):
        *parameters, mask = [_align(x, axes, batch) for x, axes in inputs[:-1]]
        d, observed = self._distribution(site, parameters), inputs[-1][0]
        shape, shaping, options = self.model.shape(batch), self.spelling.shaping, {}
        missing = len(shape) - len(d.batch_shape)
        shaping = "broadcast" if shaping == "implicit" and not site.is_observed else shaping
        if shaping == "broadcast" and site.family != "ZeroSumNormal":
            has_event = FAMILIES[site.family].parameters[0].endswith("[]")
            whole = shape + self.model.shape("c" * has_event)
            d = self._distribution(site, [jnp.broadcast_to(parameters[0], whole), *parameters[1:]])
        elif shaping == "sample_shape" and shape[missing:] == d.batch_shape and mask is None:
            options["sample_shape"] = shape[:missing]
        elif shaping in ("broadcast", "sample_shape", "expand", "event"):
            d = d.expand(shape)
        with contextlib.ExitStack() as handlers:
            if mask is not None and self.spelling.masking == "method":
                d = d.mask(mask)
            if mask is not None and self.spelling.masking == "keyword":
                options["mask"] = mask
            if mask is not None and self.spelling.masking == "handler":
                handlers.enter_context(numpyro.handlers.mask(mask=jnp.asarray(mask)))
            elif shaping == "event" and "mask" not in options:
                d = d.to_event(len(shape))
            for dim, axis in enumerate(batch if shaping == "plates" else "", -len(batch)):
                name = f"{axis}{dim}{self.suffix}"
                handlers.enter_context(numpyro.plate(name, shape[dim], dim=dim))
            sample = pp.sample if self.spelling.library == "probprim" else numpyro.sample
            return sample(site.name + self.suffix, d, obs=observed, **options)


class Spelt:
    """A model in one spelling, with the data that it observes.

    Attributes:
        function: The model as probprim takes it.
        args: The arguments of that function.
    """

    def __init__(self, model, spelling, values):
        self.model, self.spelling = model, spelling
        self.keys, self._axes, data = {}, {}, {}
        for site in model.sites:
            for leaf in [*site.leaves, site.mask]:
                if isinstance(leaf, Const) and leaf.axes:
                    key = self.keys.setdefault(repr(leaf), f"constant {len(self.keys)}")
                    data[key], self._axes[key] = np.array(leaf.value), leaf.axes
            if site.mask is not None and spelling.hidden_predictors == "nan":
                self._spoil_hidden_rows(site, data)
            if site.is_observed:
                key = f"observed {site.name}"
                data[key], self._axes[key] = self._observation(site, values), site.axes
        is_argument = spelling.data == "argument"
        self.args = (data,) if is_argument else ()
        function = (lambda data: self._run(data)) if is_argument else lambda: self._run(data)
        self.function = function if spelling.library == "probprim" else pp.from_numpyro(function)

    def names(self, names):
        """Returns the names that the function gives to these sites: one for each row in a loop."""
        return [one for name in names for one in self._names(name)]

    def spread(self, values, names):
        """Returns the oracle's values of these sites in the function's own names and shapes."""
        spread = {}
        for name in names:
            x = self._natural(self.model.site(name), values[name])
            spread |= dict(zip(self._names(name), x if self._is_split(name) else [x]))
        return spread

    def gather(self, spread, names, leading=()):
        """Undoes `spread`, for arrays that have these leading dimensions."""
        gathered = {}
        for name in names:
            x = jnp.stack([spread[one] for one in self._names(name)], len(leading))
            rows = self.model.rows if "r" in self.model.site(name).axes else 1
            gathered[name] = x.reshape(*leading, rows, -1)
        return gathered

    def _is_split(self, name):
        return self.spelling.rows == "loop" and "r" in self.model.site(name).axes

    def _names(self, name):
        return [f"{name}_{i}" for i in range(self.model.rows)] if self._is_split(name) else [name]

    def _natural(self, site, x):
        return x.reshape(self.model.shape(site.axes)).astype(int if site.is_discrete else float)

    def _observation(self, site, values):
        """Returns the data, with what no distribution could draw in the entries that are hidden."""
        x = self._natural(site, values[site.name])
        if site.mask is None:
            return x
        hidden = np.broadcast_to(
            ~_align(np.array(site.mask.value), site.mask.axes, site.axes), x.shape
        )
        x = np.where(hidden, -1 if site.is_discrete else np.nan, x)
        return np.ma.array(x, mask=hidden) if self.spelling.masking == "masked array" else x

    def _spoil_hidden_rows(self, site, data):
        """Puts NaN in the first parameter's predictors, in the rows that the mask hides wholly."""
        if "r" not in site.mask.axes:
            return
        is_hidden = ~np.reshape(site.mask.value, (self.model.rows, -1)).any(-1)
        for leaf in leaves(site.parameters[0]):
            if isinstance(leaf, Const) and "r" in leaf.axes and np.array(leaf.value).dtype == float:
                data[self.keys[repr(leaf)]][is_hidden] = np.nan

    def _run(self, data):
        is_whole = self.spelling.rows == "whole"
        by_row = [site for site in self.model.sites if "r" in site.axes and not is_whole]
        writer = _Writer(self, data)
        for site in self.model.sites:
            if site not in by_row:
                writer.make(site)
        if by_row:
            self._run_rows(by_row, writer.arrays)

    def _run_rows(self, sites, arrays):
        def step(carry, row, suffix=""):
            writer = _Writer(self, arrays | carry | row, True, suffix)
            for site in sites:
                writer.make(site)
            return {key: writer.arrays[key.removeprefix("previous ")] for key in carry}, None

        rows = {key: arrays[key] for key, axes in self._axes.items() if "r" in axes}
        rows["number"] = np.arange(self.model.rows)
        carry = {
            f"previous {site.name}": jnp.full(
                self.model.shape(site.axes[1:]), leaf.start, int if site.is_discrete else float
            )
            for site in sites
            for leaf in site.leaves
            if isinstance(leaf, Previous)
        }
        if self.spelling.rows == "loop":
            for i in range(self.model.rows):
                carry, _ = step(carry, {key: x[i] for key, x in rows.items()}, f"_{i}")
        elif self.spelling.rows == "scan":
            scan = jax.lax.scan if self.spelling.library == "probprim" else control_flow.scan
            scan(step, carry, rows)
        elif self.spelling.rows == "map":
            jax.lax.map(lambda row: step({}, row)[0], rows)
        else:
            mapper = jax.vmap if self.spelling.rows == "vmap" else functools.partial(pp.plate, "r")
            mapper(lambda row: step({}, row)[0])(rows)
