import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A test run in the background would pass on an ignored SIGINT to the commands that it interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def normal():
    """Draws seeded normal arrays: normal(2, 3, dtype=np.float64)."""
    random = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: random.standard_normal(shape).astype(dtype)
