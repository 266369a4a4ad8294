"""Holds what is learnt about the data while a model is staged, and is not in its jaxpr.

Each staging opens a `Notes` with `taking`, and the code that meets the data writes to `current()`.
The `Facts` among the notes stay with the staged program.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._util.labels import Labels, Statistic
from .columns import Coded

# What may have happened while a program was staged:
# "derived": the model computed with its data before they met JAX.
# "wraps": such a computation made an index of -1, as in `t - 1`, which is no missing code.
# "intervened": `intervene` replaced a site whose draws were given to `predict`.
# "marginal": `marginalize` took some sites out.
# "invalid": NumPyro would have refused a parameter that came from the data.
# "replayed": a transformation inside was given draws, and the statistics are those of their fit.
Tag = Literal["replayed", "derived", "wraps", "intervened", "marginal", "invalid"]
# Among the names that are kept, the empty one stands for all that `marginalize` would take out.
EVERY_NAME = frozenset({""})


@dataclass(frozen=True)
class Facts:
    """The part of the notes that a staged program keeps. `|` merges two of them."""

    labels: Labels = Labels()
    tags: frozenset[Tag] = frozenset()
    # The axes that NumPyro's plates name: a site, an axis counted from its end, and the plate.
    dims: frozenset[tuple[str, int, str]] = frozenset()
    # What `gaps.py` has noted. It serves only messages, so it does not make two programs differ.
    gaps: tuple[tuple[bytes, str], ...] = field(default=(), compare=False)
    # What `freeze` has kept of `Notes.frames`.
    frames: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    # By latent, the arrays or coded columns that `analysis/row_data.py` has found for it.
    row_data: tuple[tuple[str, tuple], ...] = field(default=(), compare=False, repr=False)
    # Each latent that `condition` or `substitute` has given a value, with that function's name.
    valued: frozenset[tuple[str, str]] = frozenset()

    def __or__(self, other: "Facts") -> "Facts":
        gaps = tuple(dict(other.gaps + self.gaps).items())
        labels = self.labels | other.labels
        tags = self.tags | other.tags
        dims = self.dims | other.dims
        frames = self.frames or other.frames
        row_data = tuple(dict(other.row_data + self.row_data).items())
        return Facts(labels, tags, dims, gaps, frames, row_data, self.valued | other.valued)


class StatisticComparison(NamedTuple):
    """How a statistic of new data compares with the fit's, whose key is `counterpart`.

    `source` is the user's line. A statistic `may_be_size` if it is a scalar, such as a maximum or a
    count, that the model might use as a length.
    """

    source: str
    counterpart: tuple | None = None
    has_changed: bool = False
    is_replayed: bool = False  # Whether it is a centre or scale, whose fitted value can be used.
    may_be_size: bool = False
    is_traced: bool = False  # Whether one of the two is unknown, since its data were traced.


@dataclass
class Notes:
    """All that is noted during one staging.

    A staging inside another shares the outer one's dicts, and has facts of its own.
    """

    # By the `id` of an array of codes, that array and the column that it stands for.
    columns: dict[int, tuple[Any, Coded]] = field(default_factory=dict)
    # By `id`, the pandas objects that may have met JAX, which ignores their index.
    indexed: dict[int, tuple[Any, str]] = field(default_factory=dict)
    # The same for matrices, with the names of their columns or dimensions.
    named: dict[int, tuple[Any, str, tuple]] = field(default_factory=dict)
    # By `id`, the values that have the rows of some tables, with their names and `RowOrigin`s.
    rows: dict[int, tuple[Any, str, tuple]] = field(default_factory=dict)
    # By `id`, the square float64 arrays, from which a Cholesky factor can recover lost digits.
    squares: dict[int, Any] = field(default_factory=dict)
    # The digests of the masked arrays that had no gap, and so became plain arrays.
    complete: set[str] = field(default_factory=set)
    # By `id`, the tables and columns of pandas and polars that the model touched, in that order.
    frames: dict[int, Any] = field(default_factory=dict)
    # By `id`, the entries that were read from the first row of a column.
    firsts: dict[int, Any] = field(default_factory=dict)
    facts: Facts = Facts()
    # For `predict`: the labels of its samples, and the names that no rewrite may take away.
    known: Labels = Labels()
    kept: frozenset[str] = frozenset()
    # For `expectation`: the discrete sites to which an estimator gives real values.
    relaxed: frozenset[str] = frozenset()
    # What the stagings around this one had computed over the rows when it began.
    earlier: tuple[Statistic, ...] = ()
    # These two serve `analysis/changes.py`. The key of a statistic is its first four fields.
    comparisons: dict[tuple, StatisticComparison] = field(default_factory=dict)
    is_size: Callable[[tuple], bool] = frozenset().__contains__

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        """Returns what has been computed over the rows so far, in order."""
        return tuple({x[:4]: x for x in self.earlier + self.facts.labels.statistics}.values())


_notes: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("notes", default=None)


def current() -> Notes:
    """Returns the notes of the running staging, or outside any, notes that are thrown away."""
    return _notes.get() or Notes()


@contextlib.contextmanager
def taking(**changes: Any) -> Iterator[Notes]:
    """Opens the notes of a new staging: the current ones, with these changes and with no facts."""
    outer = current()
    changes.setdefault("earlier", outer.statistics)
    notes = dataclasses.replace(outer, facts=Facts(), **changes)
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def report(facts: Facts) -> None:
    """Adds to the facts of the program that is being staged."""
    notes = _notes.get()
    if notes and (facts != Facts() or facts.gaps):
        notes.facts |= facts


def note_gap(digest: bytes, description: str) -> None:
    """Adds an array's gap to the facts. The first description of an array is the one kept."""
    report(Facts(gaps=((digest, description),)))


def tag(name: Tag) -> None:
    """Adds a tag to the facts of the program that is being staged."""
    notes = _notes.get()
    if notes and name not in notes.facts.tags:
        notes.facts |= Facts(tags=frozenset({name}))
