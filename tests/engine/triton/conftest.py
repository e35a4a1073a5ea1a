import gc

import pytest


@pytest.fixture(autouse=True)
def few_collections():
    """Inductor makes millions of objects that live as long as a build."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000, 20, 100)
    yield
    gc.set_threshold(*usual)
