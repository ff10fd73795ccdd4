"""Tells when the workers' copies of the trainer's variables and Python objects are out of date."""

from __future__ import annotations

import time

import tensorflow as tf

from dsrun.frameworks.tensorflow.plan import function_state, python, resources
from dsrun.frameworks.tensorflow.plan.functions import Functions
from dsrun.frameworks.tensorflow.plan.plan import Plan
from dsrun.frameworks.tensorflow.runner.python_state import Variable, Watch

# Within an epoch, looking and sending take at most a twentieth of the time.
_LEAST_PAUSE_S, _PAUSE_FACTOR = 0.05, 20


class Copies:
    """Those that one plan holds. Make it right after the plan."""

    def __init__(self, plan: Plan, dataset: tf.data.Dataset) -> None:
        functions = Functions(plan.library)
        members = [member for work in plan.works for member in work.segment.members]
        names = {copy.name for m in members for copy in function_state.variables_of(m, functions)}
        self._variables = dataset if names else None
        if names and names <= plan.originals.keys():
            self._variables = resources.holder_of([plan.originals[name] for name in names])
        self._values = self._digest()
        self._sent = [work.python for work in plan.works if work.python]
        steps = [step for sent in self._sent for step in sent.steps]
        self._watches = [(step, Watch([plan.callables[t] for t in step.tokens])) for step in steps]
        self._due = 0.0
        # A pickle also changes with settings, which is no reason to give up the workers' caches.
        has_caches = any(work.segment.cache for work in plan.works)
        self._pickles = None if has_caches else list(map(python.digest, self._sent))

    def __bool__(self) -> bool:
        return self._variables is not None or bool(self._sent)

    def are_outdated(self) -> bool:
        """For an epoch's start. It pickles the code again, so it sees every change."""
        if self._pickles is None:
            return bool(self._changed_steps()) or self._digest() != self._values
        return self._digest() != self._values or self._pickles != [*map(python.digest, self._sent)]

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def seem_outdated(self) -> bool:
        """A quicker look. A running generator can't be updated, so it is marked for the trainer."""
        changed = self._changed_steps()
        for step, variables in changed:
            if step.is_source:
                python.note_state(step, {variable.name for variable in variables})
        return bool(changed) or self._digest() != self._values

    def pause(self, busy_s: float) -> None:
        self._due = time.monotonic() + max(_LEAST_PAUSE_S, _PAUSE_FACTOR * busy_s)

    def _changed_steps(self) -> list[tuple[python.Step, set[Variable]]]:
        try:
            return [(step, names) for step, watch in self._watches if (names := watch.changed())]
        except RuntimeError:  # The program is changing a container at this moment.
            return []

    def _digest(self) -> bytes:
        return b"" if self._variables is None else resources.digest(self._variables)
