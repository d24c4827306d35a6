"""`exclude=`, on every call that takes it."""

import pickle

import mxamp
from mxamp.casting import exclusion

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd

nn = gluon.nn
pytestmark = pytest.mark.filterwarnings("error:exclude")
ODD = np.float32(1 + 2**-13)  # a weight that both low dtypes round to 1


class Own(gluon.HybridBlock):
    def __init__(self, **options):
        super().__init__(**options)
        self.w = self.params.get("w", shape=(1, 1))

    def hybrid_forward(self, F, x, w):
        return F.concat(F.dot(x, w), F.dot(x, w, name="named"))


class Branches(gluon.HybridBlock):
    """Each of its five outputs shows the precision of one product."""

    def __init__(self):
        super().__init__(prefix="net_")
        with self.name_scope():
            self.stage = nn.HybridSequential(prefix="stage_")
            with self.stage.name_scope():
                self.stage.add(nn.Dense(1, in_units=1))
            self.one, self.ten = (nn.Dense(1, in_units=1, prefix=p) for p in ("fc1_", "fc10_"))
            self.own = Own(prefix="own_")

    def hybrid_forward(self, F, x):
        parts = self.stage(x), self.one(x), self.ten(x), self.own(x)
        return F.concat(*(F.cast(part, "float32") for part in parts))


def model(hybrid):
    net = Branches()
    net.initialize(mx.init.Constant(float(ODD)))
    net.hybridize(hybrid)
    net(nd.ones((1, 1)))
    return net


def kept(net):
    return "".join(str(int(each == ODD)) for each in net(nd.ones((1, 1))).asnumpy().ravel())


def kept_in(rows):
    is_wide = {row["name"]: row["precision"] == "float32" for row in rows}
    order = ["stage_dense0_fwd", "fc1_fwd", "fc10_fwd", "own_dot0", "own_named"]
    return "".join(str(int(is_wide[f"net_{name}"])) for name in order)


CASES = [
    (lambda net: net.stage, "10000"),
    (lambda net: [net.one, net.own], "01011"),
    (lambda net: net, "11111"),
    (lambda net: "net_fc1_fwd", "01000"),
    (lambda net: ["net_fc1", "net_stage"], "11000"),
    (lambda net: ["net_fc1_", "net_stage_"], "11000"),
    (lambda net: "net_fc10_weight", "00100"),
    (lambda net: "*fc1*", "01100"),
    (lambda net: "net_own_*", "00011"),
    (lambda net: "*", "11111"),
]


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize(("excluded", "expected"), CASES)
@pytest.mark.parametrize("way", ["init", "autocast", "cast_model"])
def test_just_the_excluded_layers_stay_float32(way, excluded, expected, hybrid):
    net = model(hybrid)
    if way == "autocast":
        with mxamp.autocast("bfloat16", exclude=excluded(net)), mxamp.autocast():
            assert kept(net) == expected
        with mxamp.autocast():
            assert kept(net) == "00000"
    elif way == "init":
        mxamp.init(exclude=excluded(net))
        assert kept(net) == expected
        mxamp.deinit()
    else:
        mxamp.cast_model(net, exclude=excluded(net))
        assert kept(net) == kept(pickle.loads(pickle.dumps(net)) if not hybrid else net) == expected


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize(("name", "expected"), [("dot0", "00010"), ("named", "00001")])
def test_an_operator_has_the_same_name_hybridized_or_not(name, expected, hybrid):
    net = model(hybrid)
    with mxamp.autocast(exclude=f"net_own_{name}"):
        assert kept(net) == kept(net) == expected
    assert kept(mxamp.cast_model(net, exclude=f"net_own_{name}")) == expected


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_scope_inside_a_block_can_exclude(hybrid):
    inner = model(False)

    class Outer(gluon.HybridBlock):
        def hybrid_forward(self, F, x):
            with mxamp.autocast(exclude=inner.ten):
                return inner(x)

    net = Outer()
    net.register_child(inner)
    net.hybridize(hybrid)
    assert kept(net) == "00100"


def test_the_names_that_audit_prints_work_on_an_imported_block_and_a_module(tmp_path):
    net = model(True)
    net.export(f"{tmp_path}/m")
    symbol, params = f"{tmp_path}/m-symbol.json", f"{tmp_path}/m-0000.params"
    name = mxamp.audit(net, data=nd.ones((1, 1)))["layers"][1]["name"]
    imported = gluon.SymbolBlock.imports(symbol, "data", params)
    with mxamp.autocast(exclude=name):
        assert kept(imported) == "01000"
    assert kept(mxamp.cast_model(imported, exclude=name)) == "01000"
    module = mx.mod.Module.load(str(tmp_path / "m"), 0, label_names=None)
    with pytest.raises(ValueError, match=r"'net_fc1_fdw' \(the nearest are 'net_fc1_fwd'"):
        mxamp.init_module(module, exclude="net_fc1_fdw")
    mxamp.init_module(module, exclude=name).bind([("data", (1, 1))], for_training=False)
    assert kept(module.predict) == "01000"


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_name_that_matches_nothing_is_reported_with_the_nearest(hybrid):
    net, nearest = model(hybrid), r"no layer matches 'net_fc1_fdw' \(the nearest are 'net_fc1_fwd'"
    for _ in range(2):  # the second finds the graph planned
        scope = mxamp.autocast(exclude=["net_fc1_fdw", "net_fc10"])
        with pytest.warns(UserWarning, match=nearest) as caught, scope:
            kept(net)
        assert "matches 'net_fc10'" not in str(caught[0].message)
    mxamp.init(exclude="net_fc1_fdw")
    kept(net)
    with pytest.warns(UserWarning, match=nearest):
        mxamp.deinit()
    with pytest.raises(ValueError, match=nearest):
        mxamp.cast_model(net, exclude="net_fc1_fdw")
    assert kept(net) == "11111"
    with pytest.raises(TypeError, match="Blocks and layer names, got Parameter"):
        mxamp.init(exclude=net.one.weight)


@pytest.mark.parametrize(("excluded", "expected"), CASES)
def test_conversion_takes_what_init_takes(excluded, expected, tmp_path):
    net, x = model(True), nd.ones((1, 1))
    assert kept(mxamp.convert_hybrid_block(net, excluded_sym_names=excluded(net))) == expected
    assert kept_in(mxamp.audit(net, data=x, exclude=excluded(net))["layers"]) == expected


@pytest.mark.parametrize(("excluded", "expected"), CASES[3:])
def test_the_name_of_a_block_still_works_after_it_was_saved(excluded, expected, tmp_path):
    model(True).export(f"{tmp_path}/m")
    symbol, params, names = f"{tmp_path}/m-symbol.json", f"{tmp_path}/m-0000.params", excluded(None)
    imported = gluon.SymbolBlock.imports(symbol, "data", params)
    with mxamp.autocast(exclude=names):
        assert kept(imported) == expected
    assert kept(mxamp.cast_model(imported, exclude=names)) == expected
    rows = mxamp.audit(symbol, params, data=nd.ones((1, 1)), exclude=names)["layers"]
    assert kept_in(rows) == expected


def test_a_layer_does_not_take_along_another_that_begins_with_its_name(tmp_path):
    first = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, no_bias=True, name="fc")
    second = mx.sym.FullyConnected(first, num_hidden=1, no_bias=True, name="fc_next")
    weights = {f"{name}_weight": nd.ones((1, 1)) for name in ("fc", "fc_next")}
    mx.model.save_checkpoint(f"{tmp_path}/m", 0, second, weights, {})
    rows = mxamp.audit(f"{tmp_path}/m", data=nd.ones((1, 1)), exclude="fc")["layers"]
    assert {row["name"] for row in rows if row["precision"] == "float32"} == {"fc"}
    with pytest.raises(TypeError, match="a saved model has no Blocks"):
        mxamp.audit(f"{tmp_path}/m", data=nd.ones((1, 1)), exclude=model(False))
    with pytest.raises(ValueError, match="the block 'net' is no part of the model"):
        mxamp.audit(model(False), data=nd.ones((1, 1)), exclude=model(False))


def test_thousands_of_names_compile_nothing_and_make_a_short_complaint(monkeypatch):
    names = [f"layer{number}_fwd" for number in range(3000)]
    monkeypatch.setattr(exclusion, "_regex", None)
    found = exclusion.Exclusion(names)
    assert all(map(found.has_name, names[:1500])) and not found.has_name("other")
    assert found.complaint().endswith("and 1,492 more")
