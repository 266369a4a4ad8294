"""Runs a property on the cases that Hypothesis draws, and shrinks the first failure."""

import collections
import contextlib
import math
import re
import time
import traceback

import hypothesis

from . import checks
from .cases import PROPERTIES

# Hypothesis follows each case with slight variants of it. Drawing is cheap and checking is not, so
# only one case in this many is checked.
_STRIDE = 7
_SECONDS_TO_SHRINK = 60


class Search:
    """The test function that Hypothesis calls, with a record of what it found.

    Attributes:
        counts: How many cases passed, were refused and failed, without those tried in shrinking.
        refusals: The text of each refusal.
        failures: A report of each failure, with the case as Python.
    """

    def __init__(self, name, deadline, known):
        self.counts, self.refusals, self.failures = collections.Counter(), [], []
        self._name, self._deadline, self._known = name, deadline, known
        self._seen, self._errors, self._kind = set(), {}, None

    def __call__(self, case):
        is_new = case not in self._seen and time.time() < self._deadline
        is_due = self._kind is not None or len(self._seen) % _STRIDE == 0
        self._seen.add(case)
        if is_new and is_due:
            self._try(case)
        if case in self._errors:
            raise _Failed

    def _try(self, case):
        try:
            refusal = checks.run(PROPERTIES[self._name].check, case)
        except Exception as error:
            self._record(case, error)
        else:
            if self._kind is None:
                self.counts["refused" if refusal else "passed"] += 1
                self.refusals += [refusal] if refusal else []

    def _record(self, case, error):
        kind = (self._name, type(error).__name__, re.split("[:'0-9]", str(error))[0])
        if self._kind is None:
            self.counts["failed"] += 1
            if kind in self._known:
                self._report("is like an earlier failure", case, error)
                return
            self._known.add(kind)
            self._kind, self._deadline = kind, time.time() + _SECONDS_TO_SHRINK
        if kind == self._kind:
            self._errors[case] = error

    def _report(self, what, case, error):
        lines = "".join(traceback.format_exception(error, limit=-3))
        self.failures.append(f"This case of {self._name!r} {what}.\n{case!r}\n{lines}")

    def report_smallest(self):
        if self._errors:
            case = min(self._errors, key=lambda case: len(repr(case)))
            self._report("fails, and was shrunk", case, self._errors[case])


class _Failed(Exception):
    """Tells Hypothesis that a case failed."""


def search(name, seed, examples, deadline=math.inf, known=None):
    """Checks about this many cases of a property, and returns the `Search`.

    Args:
        deadline: The `time.time()` after which no new case is checked.
        known: A set of the kinds of failure that were shrunk before, to which this call adds. More
            failures of those kinds are reported as they are, and the search goes on.
    """
    found = Search(name, deadline, set() if known is None else known)

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=_STRIDE * examples,
        database=None,
        deadline=None,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(PROPERTIES[name].cases)
    def holds(case):
        found(case)

    with contextlib.suppress(_Failed):
        holds()
    found.report_smallest()
    return found
