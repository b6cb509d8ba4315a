import highspy
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh_highs():
    """HiGHS fixes a thread's pool at its first solve. Queries get new threads, but tests do not."""
    highspy.Highs.resetGlobalScheduler(True)
