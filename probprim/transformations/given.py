"""Stages a model on new data, with what it learnt from its data when some draws were made."""

from collections.abc import Mapping

from .._util import declared
from .._util.errors import usage_error
from .._util.labels import labels_of, learnt_of
from ..analysis.changes import settled
from ..analysis.missing import stage_whole
from ..analysis.statistics import with_statistics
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
    outer, record, learnt = notes.current(), labels_of(values), learnt_of(values)
    params = {**declared.supply().params, **(learnt.params if learnt else {})}

    def staged() -> Program:
        if whole:
            return stage_whole(model, args, kwargs)
        program = stage(model, args, kwargs)
        return with_statistics(program) if record.statistics else program

    with (
        notes.taking(known=outer.known | record, kept=outer.kept | kept),
        declared.supplying(params=params),
    ):
        names = values if isinstance(values, Mapping) else ()
        program = settled(staged, names) if record.statistics else staged()
    unknown = program.facts.labels.unlearnt - record.unlearnt
    if kept and unknown:
        raise usage_error(
            f"the samples do not say what value numpyro.param({min(unknown)!r}) had for them.",
            "Pass a result's own draws, and slice them with jax.tree.map. Or give the model "
            "its values, with numpyro.handlers.substitute(model, params).",
        )
    return program
