import os
from pathlib import Path

# One thread, so that ranks can be forked from this process, which has already imported Composer.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    os.environ["LOADERSPEC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if "LOADERSPEC_TEST_DATA" not in os.environ:
        pytest.skip("LOADERSPEC_TEST_DATA is not set")
    return Path(os.environ["LOADERSPEC_TEST_DATA"]).absolute()
