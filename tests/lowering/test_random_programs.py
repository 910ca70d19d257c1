"""A few random programs. `make random-programs` runs many."""

from conformance import random_programs
from conformance.results import RUNTIMES


def test_random_programs_match_jax_in_every_runtime():
    results = random_programs.run(range(12), list(RUNTIMES))
    assert {result.runtime for result in results} == set(RUNTIMES)
    assert [result for result in results if result.outcome != "right"] == []
