"""The operators of `mx.np` and `mx.npx` under the names that the vocabulary uses.

A step that needs one which is not here is left out of the programs that use `mx.np`.
"""

from types import SimpleNamespace

_IN_NP = "abs argmax clip exp expand_dims log max maximum mean sign sqrt square sum tanh transpose"
_IN_NPX = "batch_dot erf log_softmax pick relu sigmoid softmax"


def numpy_operators(F):
    np, npx = F.np, F.npx
    return SimpleNamespace(
        **{name: getattr(np, name) for name in _IN_NP.split()},
        **{name: getattr(npx, name) for name in _IN_NPX.split()},
        Activation=npx.activation,
        BatchNorm=npx.batch_norm,
        Convolution=npx.convolution,
        Embedding=npx.embedding,
        FullyConnected=npx.fully_connected,
        LayerNorm=npx.layer_norm,
        LeakyReLU=npx.leaky_relu,
        Pooling=npx.pooling,
        add_n=lambda *terms: sum(terms[1:], terms[0]),
        broadcast_add=np.add,
        broadcast_div=np.true_divide,
        broadcast_mul=np.multiply,
        broadcast_sub=np.subtract,
        concat=lambda *parts, dim: np.concatenate(parts, axis=dim),
        dot=np.matmul,
        rsqrt=lambda x: 1 / np.sqrt(x),
        split=lambda x, num_outputs, axis: np.split(x, num_outputs, axis),
    )
