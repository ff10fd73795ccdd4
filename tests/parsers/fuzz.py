"""`make fuzz`: the same targets, steered by coverage. The arguments are libFuzzer's."""

import logging
import sys

import atheris

with atheris.instrument_imports(include=["dsrun"]):
    from tests.parsers.damage import Choices
    from tests.parsers.targets import TARGETS

    for target in TARGETS:  # These import the rest.
        target(Choices(b""))


def run(data):
    choices = Choices(data)
    choices.of(TARGETS)(choices)


logging.disable()
atheris.Setup(sys.argv, run)
atheris.Fuzz()
