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

    With this record, `check` still sees that site's data, and a trace knows whether its branch was
    taken.
    """

    fields: Packed

    @staticmethod
    def name(site: str, number: int) -> str:
        """Returns the name of the hidden site that holds a record of `site`."""
        return f"{site}{_ABSORBED}{number}"

    @staticmethod
    def site(name: str) -> str:
        """Returns the name of the site that a hidden site records, or "" if it records none."""
        return name.rpartition(_ABSORBED)[0]


def record_type(tree: TreeDef) -> type | None:
    """Returns `Noise` or `Absorbed` if a value of this structure is one, and otherwise None."""
    cls = (tree.node_data() or (None,))[0]
    return cls if cls in (Noise, Absorbed) else None
