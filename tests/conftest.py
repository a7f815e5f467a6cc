import pytest

from workbench.devices import resolve_device


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROBES_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the GPU tests even on a CPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and resolve_device().type == "cpu" and not item.config.option.rehearse:
        pytest.skip("needs a GPU")
