"""These tests make hundreds of runs, and are about the run and not its network. So that is the smallest."""

import pytest


@pytest.fixture
def tiny(tiny, slim):
    return tiny | {"backbone": "test_resnet", "parts": 1}  # which spares each run its trial of memory
