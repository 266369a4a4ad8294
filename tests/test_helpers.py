import warnings

import numpy as np
import pytest
from helpers import close, tolerated

import probprim as pp


@pytest.mark.parametrize("actual", [[1.0], [1.0, 2.0, 3.0], np.ones(1), [1.0, 2.1]])
def test_close_fails_on_another_length_or_value(actual):
    with pytest.raises(AssertionError):
        close(actual, [1.0, 2.0])


def test_only_the_named_warnings_are_tolerated():
    with pytest.raises(AssertionError), tolerated("R-hat"):
        warnings.warn("2 transitions diverged", pp.InferenceWarning, stacklevel=1)
