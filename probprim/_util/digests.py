"""Short hashes by which a record of draws recognises the values that their fit had."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import compat

# The digest of values that cannot be read, as under `jit`.
UNKNOWN = ""


def digest(arrays: Sequence[Any]) -> str:
    """Returns a hash of the arrays' numbers in single precision, whatever their shapes."""
    if not all(map(compat.is_readable, arrays)):
        return UNKNOWN
    hashed = hashlib.blake2b(digest_size=12)
    for array in arrays:
        with np.errstate(over="ignore", invalid="ignore"):
            hashed.update(np.ascontiguousarray(array, np.float32).tobytes())
    return hashed.hexdigest()
