import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def rare_collections():
    """At its usual pace, the garbage collector takes a tenth of a simulation's time."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    yield
    gc.set_threshold(*usual)
