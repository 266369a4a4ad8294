"""A test case as plain data: a model, its spelling, and the steps that transform it.

A model lives on a grid of rows and columns. Each site and expression has `axes`, which are "", "r",
"c" or "rc", and its array has one dimension for each letter. A vector lies along the columns. The
`repr` of a case is Python that makes it again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Const(NamedTuple):
    """A number, or nested tuples of numbers."""

    value: float | tuple
    axes: str = ""


class Read(NamedTuple):
    """The value of an earlier site."""

    name: str
    axes: str = ""


class Previous(NamedTuple):
    """The value of the site that is being drawn, one row earlier. It is `start` before row 0."""

    name: str
    axes: str
    start: float


class Apply(NamedTuple):
    """A function of expressions. The oracle and the spellings each have a table of the functions.

    "take" reads the columns of its first operand that its second names. "dot" sums the product of
    its operands over the columns. "softmax" normalises over the columns. The rest are elementwise.
    """

    function: str
    operands: tuple[Expression, ...]

    @property
    def axes(self) -> str:
        each = [operand.axes for operand in self.operands]
        if self.function == "take":
            return union(without_columns(each[0]), each[1])
        return without_columns(union(*each)) if self.function == "dot" else union(*each)


Expression = Const | Read | Previous | Apply


class Family(NamedTuple):
    """The kind of value that a distribution draws, and the kind of each of its parameters."""

    value: str
    parameters: tuple[str, ...]


# A kind that ends in "[]" is a whole vector.
FAMILIES = {
    "Normal": Family("location", ("location", "scale")),
    "StudentT": Family("location", ("location", "scale")),
    "Logistic": Family("location", ("location", "scale")),
    "Gumbel": Family("location", ("location", "scale")),
    "NormalMixture": Family("location", ("simplex[]", "location[]", "scale")),
    "LogNormal": Family("positive", ("log location", "log scale")),
    "HalfNormal": Family("positive", ("scale",)),
    "Gamma": Family("positive", ("shape", "rate")),
    "Exponential": Family("positive", ("rate",)),
    "Beta": Family("probability", ("shape", "shape")),
    "Poisson": Family("count", ("mean count",)),
    "NegativeBinomial": Family("count", ("mean count", "shape")),
    "Binomial": Family("class", ("probability", "trials")),
    "Bernoulli": Family("class", ("probability",)),
    "BernoulliLogits": Family("class", ("logit",)),
    "Categorical": Family("class", ("simplex[]",)),
    "Dirichlet": Family("simplex[]", ("shape[]",)),
    "Multinomial": Family("count[]", ("simplex[]",)),
    "ZeroSumNormal": Family("zero sum[]", ("scale",)),
    "OrderedNormal": Family("ordered[]", ("logit[]",)),
    "MultivariateNormal": Family("location[]", ("location[]", "scale")),
    "GaussianRandomWalk": Family("location[]", ("scale",)),
}
# The parameters that no expression sets.
DEGREES_OF_FREEDOM, CORRELATION, MULTINOMIAL_TRIALS = 6.0, 0.6, 7


class Site(NamedTuple):
    """A random choice.

    Attributes:
        mask: Which draws of an observed site count. No later site reads a site that has a mask.
        affine: The shift and the factor of a transformed distribution. A vector has one factor.
    """

    name: str
    family: str
    axes: str
    parameters: tuple[Expression, ...]
    is_observed: bool = False
    mask: Const | None = None
    affine: tuple[Const, Const] | None = None

    @property
    def kind(self) -> str:
        return FAMILIES[self.family].value

    @property
    def is_vector(self) -> bool:
        return self.kind.endswith("[]")

    @property
    def is_discrete(self) -> bool:
        return self.kind in ("count", "class", "count[]")

    @property
    def batch_axes(self) -> str:
        """The axes along which the draws are independent given the parameters."""
        return without_columns(self.axes) if self.is_vector else self.axes

    @property
    def leaves(self) -> list[Expression]:
        expressions = [*self.parameters, *(self.affine or ())]
        return [leaf for expression in expressions for leaf in leaves(expression)]

    @property
    def parents(self) -> set[str]:
        return {leaf.name for leaf in self.leaves if isinstance(leaf, Read)}

    @property
    def is_chain(self) -> bool:
        return any(isinstance(leaf, Previous) for leaf in self.leaves)


class Model(NamedTuple):
    """Sites in order. A site without rows reads no site that has them."""

    rows: int
    columns: int
    sites: tuple[Site, ...]

    def site(self, name: str) -> Site:
        return next(site for site in self.sites if site.name == name)

    def shape(self, axes: str) -> tuple[int, ...]:
        return tuple(self.rows if axis == "r" else self.columns for axis in axes)


class Spelling(NamedTuple):
    """One way to write a model. `spellings.py` lists the choices for each field."""

    library: str = "probprim"
    rows: str = "whole"
    shaping: str = "implicit"
    lookup: str = "plain"
    masking: str = "method"
    data: str = "argument"
    hidden_predictors: str = "numbers"


class Step(NamedTuple):
    """A transformation of a model or a view of a target, as `steps.py` defines them."""

    kind: str
    names: tuple[str, ...] = ()
    number: float = 0.0


class Case(NamedTuple):
    """What one check runs on.

    Attributes:
        bits: The precision of JAX's floats.
        order: The highest derivative that is compared. Each order doubles the time of a check.
        seed: Decides the data, and the points that are tried.
    """

    model: Model
    spelling: Spelling = Spelling()
    steps: tuple[Step, ...] = ()
    bits: int = 64
    order: int = 2
    seed: int = 0


def union(*axes: str) -> str:
    return "".join(axis for axis in "rc" if any(axis in one for one in axes))


def without_columns(axes: str) -> str:
    return axes.replace("c", "")


def leaves(expression: Expression) -> Iterator[Expression]:
    if isinstance(expression, Apply):
        for operand in expression.operands:
            yield from leaves(operand)
    else:
        yield expression
