import functools
import gc

import pytest
from accelerate.utils import imports


@pytest.fixture(scope="module", autouse=True)
def _collect_only_new_objects():
    """Each `train()` runs the garbage collector, which would be most of these tests' time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="package", autouse=True)
def _look_for_each_package_once():
    """accelerate would parse a package's metadata several times in every step."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            imports, "_is_package_available", functools.cache(imports._is_package_available)
        )
        yield
