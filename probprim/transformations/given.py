"""Stages a model on new data, with what it learnt from its data when some draws were made."""

from .._util import declared
from .._util.errors import usage_error
from .._util.labels import Samples, labels_of
from ..analysis.missing import stage_whole
from ..core.staging import Model, Program, stage
from ..data import notes


def stage_given(
    model: Model,
    args: tuple,
    kwargs: dict,
    values: object,
    *,
    whole: bool = True,
    kept: frozenset[str] = frozenset(),
) -> Program:
    """Returns the model's program, with the labels, statistics and parameters that `values` carry.

    Args:
        whole: Whether to settle the program as `stage_whole` does. A transformation that returns a
            model leaves that to its caller.
        kept: The names of latents that no rewrite may take away.
    """
    outer, record = notes.current(), labels_of(values)
    learnt = values.learnt if isinstance(values, Samples) else None
    params = {**declared.supply().params, **(learnt.params if learnt else {})}
    with (
        notes.taking(known=outer.known | record, kept=outer.kept | kept),
        declared.supplying(params=params),
    ):
        program = (stage_whole if whole else stage)(model, args, kwargs)
    unknown = program.facts.labels.unlearnt - record.unlearnt
    if kept and unknown:
        raise usage_error(
            f"the samples do not say what value numpyro.param({min(unknown)!r}) had for them.",
            "Pass a result's own draws, and slice them with jax.tree.map. Or give the model "
            "its values, with numpyro.handlers.substitute(model, params).",
        )
    return program
