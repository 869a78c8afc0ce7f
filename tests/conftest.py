from functools import cache

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    from tests import tiny

    return cache(lambda architecture: tiny.save(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def model_of(folder_of):
    """A tiny model by its name in `tiny.MODELS`."""
    import mechuq
    from tests import tiny

    @cache
    def build(name):
        architecture, _, hooked = name.partition("-")
        folder = folder_of(architecture)
        return mechuq.Model(tiny.hooked_transformer(architecture, folder)) if hooked else mechuq.load(folder, "cpu")

    return build


@pytest.fixture
def model(model_of):
    return model_of("llama")
