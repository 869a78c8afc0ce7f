"""Sweeps along a matrix's rows and an autoencoder's features, against plain hooks."""

from types import SimpleNamespace

import pytest
import torch

import mechuq
from mechuq import Edit, MechuqError, Noise
from mechuq.engine import passes
from tests.patching.test_paths import swept
from tests.patching.test_sweeps import CLEAN, CORRUPT, DIFFERENCE, FACTS, close, difference

ROWS = torch.randn(40, 32, generator=torch.Generator().manual_seed(0))
NAME = "blocks.1.hook_resid_post"


class Autoencoder:
    """What `patch` reads of a SAELens object."""

    W_dec, cfg = ROWS / 4, SimpleNamespace(metadata=SimpleNamespace(hook_name=NAME))

    def encode(self, x):
        return (x @ ROWS.flip(0).T / 8 + torch.linspace(-12, 1, 40)).relu()

    def decode(self, features):
        return features @ self.W_dec + 1


@pytest.fixture(params=["stand-in", "SAELens"])
def sae(request):
    if request.param == "stand-in":
        return Autoencoder()
    sae_lens = pytest.importorskip("sae_lens")
    torch.manual_seed(0)
    config = sae_lens.TopKSAEConfig(d_in=32, d_sae=40, k=2)
    config.metadata.hook_name = NAME
    return sae_lens.TopKSAE(config)


@torch.no_grad()
def test_each_row_and_their_span_equal_an_edit_along_them(model):
    clean = model.lens.run_with_cache(CLEAN[None])[1][NAME][0]

    def by_edit(rows, value=clean, ids=CORRUPT):
        edit = Edit.project(NAME, None, rows, value, positions=range(len(ids)))
        return difference(model.lens.run_with_hooks(ids[None], fwd_hooks=edit.hooks()))

    where = {"sites": "resid_post", "layers": 1}
    close(
        swept(model, along=ROWS[:3].numpy(), by="direction", **where).restored[0, 0],
        torch.stack([*map(by_edit, ROWS[:3])]),
    )
    close(swept(model, along=ROWS, neurons=[4, 9], **where).restored[0, 0], by_edit(ROWS[[4, 9]]))
    close(swept(model, along=ROWS[0], ablate="zero", **where).restored[0, 0], by_edit(ROWS[0], 0, CLEAN))
    close(swept(model, along=ROWS).effects, swept(model, sites="resid_pre").effects)


@pytest.mark.parametrize("ablate", [None, "zero"])
@torch.no_grad()
def test_a_feature_is_swapped_and_the_error_is_kept(model, sae, ablate, monkeypatch):
    source = sae.encode(model.lens.run_with_cache(CLEAN[None])[1][NAME]) * (ablate is None)

    def by_hand(feature):
        def swap(resid, hook):
            features = sae.encode(resid)
            error = resid - sae.decode(features)
            features[..., feature] = source[..., feature]
            return sae.decode(features) + error

        return difference(model.lens.run_with_hooks((CLEAN if ablate else CORRUPT)[None], fwd_hooks=[(NAME, swap)]))

    rows, one_pass = [], passes.one_pass
    monkeypatch.setattr(passes, "one_pass", lambda model, own, **rest: rows.extend(own) or one_pass(model, own, **rest))
    found = swept(model, along=sae, by="direction", ablate=ablate)
    assert 0 < sum(bool(row.edits) for row in rows) == found.effects.count_nonzero() < 40
    close(found.restored[0, 0], torch.stack([by_hand(feature) for feature in range(40)]))
    close(swept(model, along=sae, ablate=ablate).restored[0, 0], by_hand(slice(None)))
    assert found.to_frame()["layer"].eq(1).all() and "40 features" in found.plot().layout.title.text


@pytest.mark.parametrize("options", [{"by": "direction", "along": ROWS}, {"along": ROWS[:5], "sites": ["mlp_out"]}])
def test_estimates_of_a_small_corruption_are_nearly_exact(model, options):
    arguments = (model, FACTS, Noise(0.002, on="subject"), DIFFERENCE)
    exact = mechuq.patch(*arguments, layers=[1, 3], **options).effects
    for method in ("gradient", "screened"):
        found = mechuq.patch(*arguments, layers=[1, 3], method=method, **options)
        close(found.effects, exact, atol=0.05 * exact.abs().max())


class Rescaling(Autoencoder):
    def decode(self, features):
        return 2 * super().decode(features)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "direction"}, "give `along`"),
        ({"along": ROWS.T}, "they are the rows"),
        ({"along": ROWS, "by": "head"}, "no heads or neurons"),
        ({"along": ROWS, "sites": ["z"]}, "a space for each head"),
        ({"along": ROWS, "neurons": [40]}, "from 0 to 39"),
        ({"along": Autoencoder(), "ablate": "mean"}, "no mean"),
        ({"along": SimpleNamespace(W_dec=ROWS, cfg=SimpleNamespace(d_out=32))}, "one site"),
        ({"along": Rescaling()}, "rescales"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(MechuqError, match=message):
        swept(model, **options)
