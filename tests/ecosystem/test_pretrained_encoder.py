"""DistilBERT's real weights, with their outliers, in Gluon blocks. It is downloaded once.

The model is by V. Sanh, L. Debut, J. Chaumond and T. Wolf, under Apache-2.0.
"""

from pydoc_data.topics import topics

import mxamp
from mxamp.compiler import backends

import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from support import relative_error

pytestmark = pytest.mark.ecosystem
NAME, WIDTH, HEADS = "distilbert/distilbert-base-uncased", 768, 12


class Layer(gluon.HybridBlock):
    def __init__(self, weights):
        super().__init__()

        def loaded(block, name):
            block.initialize()
            for param, key in zip(block.collect_params().values(), ("weight", "bias")):
                param.set_data(nd.array(weights[f"{name}.{key}"]))
            return block

        def dense(name):
            units, inputs = weights[f"{name}.weight"].shape
            return loaded(nn.Dense(units, flatten=False, in_units=inputs), name)

        self.q, self.k, self.v, self.out = (
            dense(f"attention.{x}_lin") for x in ("q", "k", "v", "out")
        )
        self.expand, self.gelu, self.shrink = dense("ffn.lin1"), nn.GELU(), dense("ffn.lin2")
        self.norm1, self.norm2 = (
            loaded(nn.LayerNorm(epsilon=1e-12, in_channels=WIDTH), f"{x}_layer_norm")
            for x in ("sa", "output")
        )

    def hybrid_forward(self, F, x, mask):
        q, k, v = (
            each(x).reshape((0, 0, HEADS, -1)).transpose((0, 2, 1, 3))
            for each in (self.q, self.k, self.v)
        )
        scores = F.batch_dot(q, k, transpose_b=True) / (WIDTH // HEADS) ** 0.5
        context = F.batch_dot(F.softmax(F.broadcast_add(scores, mask)), v)
        x = self.norm1(x + self.out(context.transpose((0, 2, 1, 3)).reshape((0, 0, -1))))
        return self.norm2(x + self.shrink(self.gelu(self.expand(x))))


@pytest.fixture(scope="module")
def encoder():
    """A function that gives the Gluon twin's error against float64, and PyTorch's in autocast."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(NAME).eval()
    texts = [topics[key][:size] for key, size in (("assert", 300), ("lambda", 200), ("for", 120))]
    batch = transformers.AutoTokenizer.from_pretrained(NAME)(
        texts, padding=True, return_tensors="pt"
    )
    words, is_word = batch["input_ids"], batch["attention_mask"]
    with torch.no_grad():
        layers = [
            Layer({k: v.numpy() for k, v in x.state_dict().items()})
            for x in model.transformer.layer
        ]
        embedded = nd.array(model.embeddings(words).numpy())
        theirs = {}
        for attention in ("eager", "sdpa"):
            model.set_attn_implementation(attention)
            with torch.autocast("cpu", torch.bfloat16):
                theirs[attention] = model(words, is_word)[0].double().numpy()
        exact = model.double()(words, is_word)[0].numpy()
    kept, mask = is_word.numpy() > 0, nd.array((is_word.numpy()[:, None, None] - 1) * 1e9)

    def error(hybrid):
        x = embedded
        for layer in layers:
            layer.hybridize(hybrid)
            x = layer(x, mask)
        return relative_error([x.asnumpy()[kept]], [exact[kept]])

    return error, {key: relative_error([y[kept]], [exact[kept]]) for key, y in theirs.items()}


def test_the_twin_is_the_same_model(encoder):
    assert encoder[0](True) < 1e-5


@pytest.mark.parametrize(
    ("hybrid", "is_real", "records"),
    [(True, True, True), (True, True, False), (False, True, True), (True, False, False)],
)
def test_its_error_in_bfloat16_is_no_larger_than_pytorchs(
    encoder, hybrid, is_real, records, monkeypatch
):
    # This model runs on mxamp's own operators, which give real bfloat16's numbers on any CPU.
    monkeypatch.setattr(backends, "bfloat16_choice", lambda: (is_real, "set by a test"))
    with mxamp.autocast("bfloat16"), (autograd.record if records else autograd.pause)(False):
        ours, theirs = encoder[0](hybrid), encoder[1]
    print(f"mxamp {ours:.5f}, PyTorch {theirs}")
    # Single calls and the emulation round where PyTorch's unfused attention does, so they differ
    # from it by chance alone.
    assert 1e-4 < ours <= (theirs["sdpa"] if hybrid and is_real else 1.05 * theirs["eager"])
