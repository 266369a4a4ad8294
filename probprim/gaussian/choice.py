"""Chooses the latents to transport: those whose prior is Gaussian given the rest, or nearly so.

The choice narrows in three steps. `candidates` takes a quick look at the model's distributions.
`jointly_gaussian` drops the latents that scale others, and `worth_it` drops those that a metric can
follow unaided. A transport is a bijection whatever is chosen, so a poor choice costs only speed.
"""

from collections.abc import Iterator

from numpyro import distributions as dist

from .._util.compat import Equation
from ..analysis.dependence import SiteFlow
from ..core.staging import Code
from ..distributions import parts
from ..distributions.icar import ICAR
from ..flat.affinity import PRODUCTS
from ..flat.expressions import Step, Value, upstream
from ..jaxpr.dataflow import NO_MARKS, Marks
from . import families
from .dependence import NONLINEAR, OTHER, Dependence
from .sites import SiteGraph, classes_of, has_residuals, innermost
from .system import System

# A metric can learn fixed correlations among this many coordinates as well as a transport can. The
# value is a judgement: a lower one pays for needless transports, and a higher one leaves long
# series to the metric.
_SMALL = 32
# A model with more candidate arrays than this is not analysed, since the analysis and the compiled
# code grow with each array. It is left to `sitewise.py`. The value is a round choice.
_MOST_ARRAYS = 64


def candidates(code: Code) -> list[str]:
    """Returns the latents that might be transported, or none if it plainly cannot pay."""
    sites = code.sites
    names = [x for x in sites.names("latent") if has_residuals(sites[x]) and not sites[x].in_branch]
    names = [x for x in names if all(0 not in shape for shape in sites[x].shapes)]
    if not names or sum(len(sites[name].shapes) for name in names) > _MOST_ARRAYS:
        return []
    proper = [x for x in names if dist.ImproperUniform not in classes_of(sites[x])]
    flow = _Hierarchy(proper, [x for x in proper if sites[x].shapes != [()]])
    flow.run(code.jaxpr, [])
    structured = {*families.SERIAL, ICAR, dist.CAR, dist.MultivariateNormal}
    is_hopeful = flow.is_found or any(classes_of(sites[name]) & structured for name in names)
    return names if is_hopeful else []


class _Hierarchy(SiteFlow):
    """Looks for a prior that depends on a latent, or an array that a latent scales or sums up."""

    def __init__(self, proper: list[str], arrays: list[str]):
        self._proper, self._arrays, self.is_found = proper, arrays, False

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        self.is_found |= spec.name in self._proper and any(ins)
        if spec.kind == "deterministic":
            return ins
        return [NO_MARKS if spec.observed else Marks({spec.name})] * len(eqn.outvars)

    def through(self, control: Marks, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        name = eqn.primitive.name
        if name in ("cumsum", "scan") or (name in PRODUCTS and all(ins)):
            self.is_found |= any(not one.isdisjoint(self._arrays) for one in ins)
        return super().through(control, eqn, ins)


def jointly_gaussian(sites: SiteGraph, names: list[str]) -> list[str]:
    """Returns `names` without the latents that are scales or coefficients for the others."""
    while names:
        marks = sites.dependence(names)
        owners = sites.owners(names)
        if not (culprits := next(_culprits(sites, names, marks), None)):
            break
        names = [name for name in names if name not in {owners[i] for i in culprits}]
    return names


def _culprits(sites: SiteGraph, names: list[str], marks: Dependence) -> Iterator[frozenset[int]]:
    """Yields sets of arrays, by number, that scale other arrays or make a prior nonlinear."""
    arrays, priors = sites.arrays(names), [x.white for name in names for x in sites.residuals[name]]
    is_plain = [marks[x] & {OTHER, *range(len(arrays))} <= {i} for i, x in enumerate(priors)]

    def size(value: Value) -> int:
        return sum(arrays[i].own.size for i in marks.variables(value))

    def coefficient(step: Step) -> Value:
        """Returns the operand of a product that more likely scales the other."""
        if step.eqn.primitive.name == "div":
            return step.operands[1]
        varying = filter(marks.variables, step.operands)
        return min(varying, key=lambda x: (marks.is_affine(x), size(x)))

    # In `exp(log_tau) * z`, a latent with a fixed prior scales a larger one.
    for step in sites.graph.steps:
        if step.eqn.primitive.name in PRODUCTS and all(map(marks.variables, step.operands)):
            factor = coefficient(step)
            is_fixed = all(is_plain[i] for i in marks.variables(factor))
            if is_fixed and OTHER not in marks[factor] and size(factor) < size(step.results[0]):
                yield marks.variables(factor)
    for prior in filter(lambda x: NONLINEAR in marks[x], priors):
        steps = upstream([prior], lambda x: NONLINEAR not in marks[x])[0]
        yield marks.variables(coefficient(steps[0]))


def worth_it(system: System, values: list[Value]) -> list[str]:
    """Returns the latents worth transporting.

    They are those scaled by another latent, large linked arrays, and any that one of `values` ties
    to these or to a state.
    """
    arrays = {
        i
        for i, one in enumerate(system.priors)
        if system.is_scaled(one)
        or (system.variables[i].size > _SMALL and _is_linked(system, one[0]))
    }
    arrays |= {*range(len(system.priors), len(system.variables))}  # These are the states.
    reads = [system.marks.variables(x) for x in values]
    while more := {i for read in reads if read & arrays for i in read} - arrays:
        arrays |= more
    owners = system.sites.owners(system.names)
    return list(dict.fromkeys(name for i, name in enumerate(owners) if i in arrays))


def is_bilinear(system: System, predictors: list[Value], totals: list[Value]) -> bool:
    """Returns whether variables multiply a predictor, as in a factor model or a neural network.

    A Gaussian then follows the likelihood too poorly for its correlations to be worth their cost.
    """
    return any(
        step.eqn.primitive.name in PRODUCTS
        and all(map(system.marks.variables, step.operands))
        and len({system.marks.variables(x) for x in step.operands}) > 1
        and not set(predictors).isdisjoint(step.operands)
        for step in upstream(totals, set(predictors).__contains__)[0]
    )


def without(system: System, values: list[Value]) -> tuple[str, ...]:
    """Returns the system's latents, less the one with the largest array that `values` read.

    If the values read no latent, the largest of all is left out.
    """
    owners = system.sites.owners(system.names)
    read = {i for x in values for i in system.marks.variables(x) if i < len(owners)}
    largest = max(read or range(len(owners)), key=lambda i: system.variables[i].size)
    return tuple(name for name in system.names if name != owners[largest])


def distributions_of_latents(code: Code) -> list[parts.Part]:
    return [d for name in code.sites.names("latent") for d in innermost(code.sites[name].spec)]


def _is_linked(system: System, difference: Value) -> bool:
    """Returns whether a row of `difference` reads several entries of one array."""
    return system.counts.get(difference, 1) > len(system.marks.variables(difference))
