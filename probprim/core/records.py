"""The hidden values that a marginalised model records. They appear in no result."""

from dataclasses import dataclass

import jax

from ..jaxpr.layout import Packed, TreeDef

_ABSORBED = "/absorbed "


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Noise:
    """Zeros, which a walker that has a key replaces by random bits for the redraws."""

    words: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Absorbed:
    """The distribution and value of a site whose density is now part of a factor.

    With it, `check` still sees that site's data, and a trace knows whether its branch was taken.
    """

    fields: Packed

    @staticmethod
    def name(site: str, number: int) -> str:
        return f"{site}{_ABSORBED}{number}"

    @staticmethod
    def site(name: str) -> str:
        return name.rpartition(_ABSORBED)[0]


def record_type(tree: TreeDef) -> type | None:
    cls = (tree.node_data() or (None,))[0]
    return cls if cls in (Noise, Absorbed) else None
