import pytest

import workbench as wb
from workbench.counting import Counting
from workbench.models.kinds import config_for


@pytest.fixture(scope="session")
def task():
    return Counting(length=40)


@pytest.fixture(scope="session")
def untrained(task):
    return config_for(task, {}).build(seed=0).eval()


@pytest.fixture(scope="session")
def linear():
    return wb.load("counting-64-linear")
