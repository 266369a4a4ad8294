"""`scope`: use one sub-model several times."""

from dataclasses import replace
from typing import Any

from .._util.errors import usage_error
from ..core.staging import Model, require_model, stage
from ..core.walker import remake
from ..data import notes
from ..jaxpr.layout import PyTree


def scope(model: Model, name: str) -> Model:
    """Returns the model with each site renamed to `name/site`.

    >>> inner = pp.scope(lambda: pp.sample("x", dist.Normal()), "left")
    >>> list(pp.trace(inner)(jax.random.key(0)).values)
    ['left/x']
    """
    require_model(model)
    if not isinstance(name, str) or not name:
        raise usage_error(
            f"a scope's name must be a string, not {name!r:.80}.", 'Write pp.scope(model, "name").'
        )

    def inside(names: frozenset[str]) -> frozenset[str]:
        """Returns the names that lie in this scope, without the scope's prefix."""
        own = (x for x in names if not x or x.startswith(f"{name}/"))
        return frozenset(x.removeprefix(f"{name}/") for x in own)

    def scoped(*args: Any, **kwargs: Any) -> PyTree:
        outer = notes.current()
        with notes.taking(kept=inside(outer.kept), relaxed=inside(outer.relaxed)):
            program = stage(model, args, kwargs)
        labels = program.facts.labels.under(name)
        axes = tuple(one._replace(path=f"{name}/{one.path}") for one in labels.axes)
        dims = frozenset(
            (f"{name}/{site}", axis, plate) for site, axis, plate in program.facts.dims
        )
        facts = replace(program.facts, labels=replace(labels, axes=axes), dims=dims)
        row_data = tuple((f"{name}/{site}", arrays) for site, arrays in facts.row_data)
        valued = frozenset((f"{name}/{site}", caller) for site, caller in facts.valued)
        program = replace(program, facts=replace(facts, row_data=row_data, valued=valued))
        every_site = dict.fromkeys(program.sites)
        return remake(program, every_site, lambda site, _: site.emit(name=f"{name}/{site.name}"))

    return scoped
