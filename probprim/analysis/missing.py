"""Missing observations on which later sites depend become latents, named `site/missing`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from .._util.errors import ModelError
from ..core.control_flow import Key, Named
from ..core.inventory import Entry
from ..core.site import Site, activity
from ..core.staging import Code, Model, Program, compiled, restage, stage
from ..core.walker import Handler, Walker
from ..data.masked import Masked
from ..distributions import scoring
from ..jaxpr.layout import PyTree, flatten
from .dependence import independent_of, tied_to
from .influence import causes


def missing_name(name: str) -> str:
    return f"{name}/missing"


def stage_whole(model: Model, args: tuple, kwargs: dict) -> Program:
    """`stage`, with a latent for each site whose missing values matter to another."""
    program = stage(model, args, kwargs)
    if program.sites.names("hidden"):
        _require_unused_redraws(program.code)
    if not any(map(_has_mask, program.sites.values())):
        return program
    gaps = _gaps_that_matter(program.code, program.data_types)

    def fill(site: Site, key: Key, value: PyTree) -> tuple[PyTree, None]:
        return (_with_latent(site) if site.name in gaps else site.emit()), None

    return restage(lambda: _run(program, fill)[0]) if gaps else program


@functools.lru_cache(maxsize=16)
def _require_unused_redraws(code: Code) -> None:
    hidden, found = code.sites.names("hidden"), causes(code.jaxpr)
    for name in code.sites.names("latent", "observed", "factor"):
        if not found[name].isdisjoint(hidden):
            raise ModelError(
                f"site {name!r} depends on a latent that pp.marginalize has summed out.",
                code.sites[name].spec.source,
                "Apply pp.marginalize to the whole model, with this site in it.",
            )


def known_gaps(program: Program) -> dict[str, np.ndarray]:
    """For latents of missing values, which draws are needed, where the data alone decide that."""
    if not any(entry.spec.is_partial for entry in program.sites.values()):
        return {}
    if any(isinstance(leaf, jax.core.Tracer) for leaf in program.data):
        return {}
    with jax.core.eval_context():
        return {name: np.asarray(flags) for name, flags in _needed(program).items()}


@compiled
def _needed(program: Program) -> Named:
    def flags(probe: jax.Array) -> Named:
        def note(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
            entry = program.sites[site.name]
            value = tied_to(probe, entry.zeros()) if entry.role == "latent" else site.obs
            return value, activity(site) if entry.spec.is_partial else None

        return {name: x for name, x in _run(program, note)[1].items() if x is not None}

    return independent_of(flags)


def _run(program: Program, handler: Handler, summed: bool = False) -> tuple[PyTree, Named]:
    outs, results = Walker(program, handler, summed).walk(program.code.jaxpr, [], None, {})
    return program.code.output.build(outs), results


def _has_mask(entry: Entry) -> bool:
    return entry.spec.observed and not {Masked, dist.MaskedDistribution}.isdisjoint(
        entry.spec.fields.classes()
    )


@functools.lru_cache(maxsize=16)
def _gaps_that_matter(code: Code, data_types: tuple) -> frozenset[str]:
    def matters(name: str, data: list) -> None:
        def operands(probe: jax.Array) -> Named:
            def note(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
                value = code.sites[site.name].zeros()
                used = sum(
                    (
                        jnp.sum(x != 0)
                        for x in flatten((site.dist, site.obs, site.mask))[0]
                        if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
                    ),
                    jnp.ones((), int),
                )
                return tied_to(probe, value) if site.name == name else value, used

            return _run(Program(data, code), note, summed=True)[1]

        if len(independent_of(operands)) < len(code.sites):
            found.add(name)

    found: set[str] = set()
    for name, entry in code.sites.items():
        if _has_mask(entry) and missing_name(name) not in code.sites:
            jax.eval_shape(functools.partial(matters, name), list(data_types))
    return frozenset(found)


def _with_latent(site: Site) -> Any:
    if not isinstance(site.dist, dist.Distribution):
        raise ModelError(
            f"later sites depend on masked entries of site {site.name!r}. They can be inferred "
            "only if its distribution is a single one of NumPyro's.",
            site.source,
            "Split the site, or go on with the data and not with what pp.sample returns.",
        )
    base, obs = scoring.without_masks(site.dist, site.obs)
    needed = ~obs.present.all(tuple(range(-base.event_dim, 0)))
    whole = base.expand(needed.shape)
    latent = Site(
        missing_name(site.name), "sample", site.source, whole, _needed=needed, scale=site.scale
    ).emit()
    return site.emit(obs=Masked(obs.data, obs.present, latent))
