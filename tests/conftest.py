import gc
import importlib
import os
from fnmatch import fnmatchcase
from pathlib import Path

# One thread, so that ranks can be forked from this process, which has already imported Composer.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# It would look for a newer release of itself.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import hypothesis
import pytest
from stores import bucket, new_cache, s3_server  # noqa: F401

# Seeded and without deadlines, so that a failure is the same on any machine.
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    os.environ["LOADERSPEC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def warmed_for_forks():
    """What each forked rank would otherwise spend a second or two on."""
    for name in "config.building", "datasets.chat", "datasets.tokens", "models.huggingface":
        importlib.import_module(f"loaderspec.{name}")
    importlib.import_module("composer.utils.collect_env").get_cpu_model()


@pytest.fixture(scope="session")
def real_data():
    if "LOADERSPEC_TEST_DATA" not in os.environ:
        pytest.skip("LOADERSPEC_TEST_DATA is not set")
    return Path(os.environ["LOADERSPEC_TEST_DATA"]).absolute()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        quick = item.get_closest_marker("slow_except")
        if quick and not any(fnmatchcase(item.callspec.id, pattern) for pattern in quick.args):
            item.add_marker("slow")


def pytest_collection_finish():
    # The collector would walk every imported module's objects, here and in each fork, whose pages that then copies.
    gc.collect()
    gc.freeze()
