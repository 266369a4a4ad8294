"""The transformations under test: what each does in probprim, and what the oracle then expects.

To add one, write a function that changes a `Subject`, put it in `STEPS`, and draw it in `cases.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np

import probprim as pp

from . import oracle
from .spellings import Spelt


class Subject:
    """A case's model in probprim, beside what the oracle knows of it.

    Attributes:
        function: The model in probprim, after the steps so far.
        target: The `Target` after the views so far, once `make_target` has been called.
        ends: Two points of that target. The checks work along the line between them.
        model: The model for the oracle. It lacks the sites that were made constants.
        values: A draw of every site. It holds the data, and the values of whatever is fixed.
        others: A second draw, which gives the checks a direction to move in.
        free: The latents that are arguments of the density.
        integrated: The latents that are summed or integrated out.
        raw: The names in probprim of the latents that are non-centred.
        raw_values: Both draws in terms of those latents, if there are any.
        power: The power of the likelihood.
        is_normalised: Whether the oracle knows the constant in the target's density.
    """

    def __init__(self, case):
        self.case, self.model = case, case.model
        self.rng = np.random.default_rng(case.seed)
        self.values = self.rounded(oracle.draw(case.model, self.rng))
        self.others = self.rounded(oracle.draw(case.model, self.rng))
        self.spelt = Spelt(case.model, case.spelling, self.values)
        self.function, self.args = self.spelt.function, self.spelt.args
        self.free = [site.name for site in case.model.sites if not site.is_observed]
        self.integrated, self.power = [], 1.0
        self.raw, self.raw_values = [], []
        self.target, self.ends = None, None
        self.is_normalised = True

    def rounded(self, values):
        dtype = np.float32 if self.case.bits == 32 else np.float64
        return {name: x.astype(dtype).astype(float) for name, x in values.items()}

    @property
    def continuous(self):
        return [name for name in self.free if not self.model.site(name).is_discrete]

    def take_out(self, names):
        self.free = [name for name in self.free if name not in names]

    def apply(self, steps):
        for step in steps:
            STEPS[step.kind](self, step)


def condition(subject, step):
    subject.function = pp.condition(
        subject.function, subject.spelt.spread(subject.values, step.names)
    )
    sites = [
        x._replace(is_observed=x.is_observed or x.name in step.names) for x in subject.model.sites
    ]
    subject.model = subject.model._replace(sites=tuple(sites))
    subject.take_out(step.names)


def intervene(subject, step):
    subject.function = pp.intervene(
        subject.function, subject.spelt.spread(subject.values, step.names)
    )
    sites = [site for site in subject.model.sites if site.name not in step.names]
    subject.model = subject.model._replace(sites=tuple(sites))
    subject.take_out(step.names)


def noncenter(subject, step):
    names = subject.spelt.names(step.names)
    for values in (subject.values, subject.others):
        fixed = pp.substitute(subject.function, subject.spelt.spread(values, subject.free))
        run = pp.trace(pp.noncenter(fixed, names, centring=step.number))
        subject.raw_values.append(run(jax.random.key(0), *subject.args).values)
    subject.function = pp.noncenter(subject.function, names, centring=step.number)
    subject.raw += names


def marginalize(subject, step):
    names = [x + "/raw" * (x in subject.raw) for x in subject.spelt.names(step.names)]
    subject.function = pp.marginalize(subject.function, names)
    subject.integrated += step.names
    subject.take_out(step.names)


def unconstrain(subject, step):
    """Makes the target. The steps that follow are its views."""
    discrete = [name for name in subject.free if name not in subject.continuous]
    subject.integrated += discrete
    subject.take_out(discrete)
    target = subject.target = pp.unconstrain(subject.function, discrete="sum")(*subject.args)
    draws = [subject.spelt.spread(x, subject.free) for x in (subject.values, subject.others)]
    draws = subject.raw_values or draws
    subject.ends = [target.unconstrain({name: x[name] for name in target.slices}) for x in draws]


def temper(subject, step):
    subject.target = subject.target.temper(step.number)
    subject.power *= step.number


def precompute(subject, step):
    subject.target = subject.target.precompute(sufficient_statistics=not step.number)


FORMS = (None, "tied", "diagonal", "sitewise", "noncentred")


def reparameterize(subject, step):
    """An odd number gives anchors, and the rest of it picks the form."""
    anchors, form = jnp.stack(subject.ends) if step.number % 2 else None, FORMS[step.number // 2]
    subject.target = subject.target.reparameterize(anchors, form=form)
    subject.ends = [subject.target.locate(x) for x in subject.ends]


def given(subject, step):
    names, whole = subject.spelt.names(step.names), subject.target
    subject.target = whole.given(subject.ends[0], names)
    parts = [part for name, part in whole.slices.items() if name in names]
    subject.ends = [jnp.concatenate([x[part] for part in parts]) for x in subject.ends]
    subject.take_out(set(subject.free) - set(step.names))
    subject.is_normalised = False


def warp(subject, step):
    start, width = subject.ends[0], subject.ends[1] - subject.ends[0]
    subject.target = subject.target.warp(
        lambda z: (start + width * jnp.sinh(z), jnp.log(jnp.abs(width) * jnp.cosh(z)).sum())
    )
    subject.ends = [jnp.zeros_like(start), jnp.full_like(start, np.arcsinh(1.0))]


STEPS = {
    step.__name__: step
    for step in (
        *(condition, intervene, noncenter, marginalize),
        *(unconstrain, temper, precompute, reparameterize, given, warp),
    )
}
