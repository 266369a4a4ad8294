"""A hierarchical model over a tree of regions, fitted to data simulated from it.

Each region's level is its parent's plus a step. All the steps are one site, shaped as the tree.
"""

import dataclasses
from typing import Any

import jax
import numpyro.distributions as dist

import probprim as pp
from probprim import inference


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Region:
    value: Any
    children: dict[int, "Region"]


def regions(value, widths):
    """A tree with `value` at every node, and `widths[i]` children for each node at depth i."""
    children = {i: regions(value, widths[1:]) for i in range(widths[0])} if widths else {}
    return Region(value, children)


def accumulate(steps, above, spread):
    level = above + spread * steps.value
    return Region(level, {i: accumulate(c, level, spread) for i, c in steps.children.items()})


def survey(widths, num_readings):
    spread = pp.sample("spread", dist.LogNormal(0, 0.5))
    steps = pp.sample("steps", regions(dist.Normal(0, 1), widths))
    levels = pp.deterministic("level", accumulate(steps, 0.0, spread))
    pp.sample("readings", jax.tree.map(dist.Normal, levels), sample_shape=num_readings)


design = (3, 2), 10
truth = pp.trace(survey)(jax.random.key(0), *design)
observed = pp.condition(survey, {"readings": truth.values["readings"]})
fit = inference.mcmc(observed, inference.nuts(target_acceptance=0.9), keep=["spread", "level"])
summary = fit(jax.random.key(1), *design).summary()

true_values = jax.tree.leaves([truth.values["spread"], truth.deterministic["level"]])
print(f"{'':36}{'true':>7}{'mean':>7}{'sd':>7}")
for (label, row), true in zip(summary.items(), true_values):
    print(f"{label:36}{true:7.2f}{row['mean']:7.2f}{row['sd']:7.2f}")
