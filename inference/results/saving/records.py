"""The library's own records, under the names that files know them by.

These names are the format. If a class renames, adds or drops a field, translate here, so that
every earlier file still opens.
"""

from typing import Any

import jax

from ...adaptation.ensemble import Pool
from ...adaptation.metric import Metric
from ...adaptation.windows import DualAveraging, Warmup
from ...initialization.gaussians import FullRank, LowRank, MeanField, Mixture
from ...sampling.chain import Chain
from ...variational.flow import Couplings
from ...variational.guides import Within
from ...variational.pathfinder import Stretched
from ..psis import Quality
from .archive import require
from .trees import ARRAYS

# A field is an array, unless its name ends in a mark: ? an array or None, * a list of arrays,
# : a record, and ; a record or None.
_RECORDS: dict[str, tuple[type, str]] = {
    "chains": (Chain, "seed iteration log_density is_started num_gradients warmup: pool; state?"),
    "warmup": (Warmup, "length next_fit metric: step: draws gradients num_stored"),
    "metric": (Metric, "scales rank matrix? excess? directions?"),
    "dual_averaging": (DualAveraging, "centre error num_updates log_step log_average num_averaged"),
    "pool": (Pool, "metric: is_fitted log_duration log_average mean_square num_updates"),
    "quality": (Quality, "elbo khat efficiency highest_khat"),
    "mean_field": (MeanField, "loc scale"),
    "full_rank": (FullRank, "loc scale_tril"),
    "low_rank": (LowRank, "loc scale factor"),
    "stretched": (Stretched, "loc scale basis tril"),
    "mixture": (Mixture, "components: log_weights"),
    "couplings": (Couplings, "first* second*"),
    "within": (Within, "frame: inner:"),
}
_NAMES = {cls: name for name, (cls, _) in _RECORDS.items()}
_MARKS = "?*:;"


def described(record: Any) -> Any:
    """A dict of its fields, with its name under "record"."""
    if type(record) not in _NAMES:
        return record
    name = _NAMES[type(record)]
    fields = (field.rstrip(_MARKS) for field in _RECORDS[name][1].split())
    return {"record": name} | {field: described(getattr(record, field)) for field in fields}


def built(description: dict, *expected: str) -> Any:
    require(not expected or description["record"] in expected, "a record is of the wrong kind")
    cls, fields = _RECORDS[description["record"]]
    found = {}
    for field in fields.split():
        name, mark = field.rstrip(_MARKS), field[-1]
        found[name] = value = description[name]
        if value is None and mark in "?;":
            continue
        if mark in ":;":
            found[name] = built(value)
        else:
            items = jax.tree.leaves(value) if mark == "*" else [value]
            require(all(isinstance(x, ARRAYS) for x in items), f"{name} is not an array")
    return cls(**found)
