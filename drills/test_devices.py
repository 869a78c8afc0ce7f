"""Every entry point on more architectures than the tests have time for, on one pretended GPU, on two, and on MPS."""

from functools import cache

import pytest

import mechuq
from tests import tiny
from tests.entry_points import CALLS, assert_same
from tests.pretend_gpu import PretendGPU

ARCHITECTURES = ["llama", "gpt2", "gpt_neox", "mixtral", "bloom", "cohere", "falcon", *tiny.FAMILIES]


def outcome(call, model):
    """Where a model lacks a site, it is to be refused alike on every device."""
    try:
        return call(model)
    except mechuq.MechuqError as error:
        return str(error)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def saved(request, tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("model"), request.param)
    model = mechuq.load(folder, "cpu")
    return folder, model.shortcuts, cache(lambda name: outcome(CALLS[name], model))


@pytest.mark.parametrize("device", ["cuda", "auto", "mps"])
def test_every_entry_point_gives_the_results_of_the_cpu(saved, device):
    folder, shortcuts, on_cpu = saved
    with PretendGPU():
        model = mechuq.load(folder, device, "float32")
        found = {name: outcome(call, model) for name, call in CALLS.items()}
    for name in CALLS:
        assert_same(found[name], on_cpu(name), name)
    # The fast path does not follow Gemma 4's inputs for each layer from one GPU to another.
    has_inputs = getattr(model.lens.original_model.config, "hidden_size_per_layer_input", 0)
    assert model.shortcuts == shortcuts or (has_inputs and device == "auto")
