import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, traverse_util
from safetensors.numpy import save_file

from coldchain.core.errors import ColdchainError, ConfigError

X = {"x": {"shape": ["batch", 3]}}
ONES = np.ones((2, 3), np.float32)
LINEN = """
    import flax.linen as nn

    class Net(nn.Module):
        width: int = 4

        def setup(self):
            self.first, self.norm, self.drop = nn.Dense(self.width), nn.BatchNorm(), nn.Dropout(0.5)
            self.last = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, None)))

        def encode(self, x, train=False):
            return self.drop(self.norm(self.first(x), not train), not train)

        def __call__(self, x, train=False):
            self.sow("losses", "size", x.sum())
            return self.last(self.encode(x, train))

    net = Net()

    def make(scale=1):
        return Net(4 * scale)
"""
NNX = """
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, depth=12, *, rngs):
            self.layers = nnx.List([nnx.Linear(3, 3, rngs=rngs) for _ in range(depth)])
            self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
            self.positions = jnp.arange(3.0)

        def __call__(self, x):
            for layer in self.layers:
                x = x + jnp.tanh(layer(x))
            return self.drop(self.norm(x)) + self.positions

    net = Net(rngs=nnx.Rngs(5))

    def make():
        return Net(rngs=nnx.Rngs(6))

    def make_with(depth, rngs):
        return Net(depth, rngs=rngs)
"""


def trained(tree, seed=0):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: random.uniform(0.5, 1.5, leaf.shape).astype(np.float32), tree)


def save(project, tree, kind="msgpack"):
    path = project.folder / "weights"
    flat = traverse_util.flatten_dict(flax.serialization.to_state_dict(tree)) if kind != "orbax" else {}
    if kind == "orbax":
        ocp.PyTreeCheckpointer().save(path, tree)
    elif kind == "msgpack":
        path.write_bytes(flax.serialization.to_bytes(tree))
    else:
        save_file({kind.join(keys): np.asarray(leaf) for keys, leaf in flat.items()}, path)


def trace(project, model="Net", **source):
    return project.trace({"checkpoint": "weights", "model": f"models.py:{model}", **source}, inputs=X)


@pytest.fixture
def linen(project):
    net = project.define(LINEN)["net"]
    variables = trained(jax.eval_shape(net.init, jax.random.key(0), ONES))
    return net, {name: variables[name] for name in ("params", "batch_stats")}


def training_state(variables, **more):
    params = variables["params"]
    return {
        "step": 7,
        "params": params,
        "opt_state": optax.adam(0.1).init(params),
        "batch_stats": variables["batch_stats"],
        **more,
    }


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        (lambda v: v, "msgpack"),
        (lambda v: v, "."),
        (training_state, "/"),
        (lambda v: {"state": training_state(v, rng=jax.random.key(1))}, "orbax"),
        (lambda v: {"params": v, "opt_state": optax.sgd(0.1, 0.9).init(v)}, "msgpack"),
        (lambda v: {"optimizer": {"target": v["params"]}, "model_state": {"batch_stats": v["batch_stats"]}}, "msgpack"),
        (lambda v: training_state(v, ema_params=trained(v["params"], 1)), "msgpack"),
    ],
)
def test_linen_takes_its_collections_from_a_training_state(project, linen, layout, kind):
    net, variables = linen
    save(project, layout(variables), kind)
    assert trace(project).weight_bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(variables))
    project.assert_computes(lambda x: net.apply(variables, x))


def test_linen_instances_classes_factories_and_methods(project, linen):
    net, variables = linen
    save(project, variables)
    sources = [{"model": "net"}, {"args": {"width": 4}}, {"model": "make", "args": {}}, {"call_args": {"train": False}}]
    assert len({trace(project, **source).digest for source in sources}) == 1
    trace(project, method="encode")
    project.assert_computes(lambda x: net.apply(variables, x, method="encode"))
    with pytest.raises(ConfigError, match=r"no method 'decode'.*encode, __call__"):
        trace(project, method="decode")
    with pytest.raises(ColdchainError, match="training mode"):
        trace(project, call_args={"train": True})
    with pytest.raises(ColdchainError, match="no checkpoint"):
        project.trace({"model": "models.py:Net"}, inputs=X)


def test_ambiguity_lists_the_candidates_and_select_settles_it(project, linen):
    net, variables = linen
    teacher, ema = trained(variables, 1), trained(variables["params"], 2)
    save(project, {"student": variables | {"ema": ema}, "teacher": teacher})
    with pytest.raises(ColdchainError, match=r"student/ema, student/params, teacher/params\. Set source\.select"):
        trace(project)
    trace(project, select="teacher")
    project.assert_computes(lambda x: net.apply(teacher, x))
    trace(project, select="student/ema")
    project.assert_computes(lambda x: net.apply(variables | {"params": ema}, x))


def test_select_need_not_name_a_checkpoint_s_only_item(project, linen):
    net, variables = linen
    save(project, {"state": training_state(variables, ema=(ema := trained(variables["params"], 2)))})
    assert trace(project, select="state/ema") == trace(project, select="ema")
    project.assert_computes(lambda x: net.apply(variables | {"params": ema}, x))


def test_a_mismatch_lists_missing_extra_and_misshapen_paths(project, linen):
    _, variables = linen
    params = variables["params"]
    save(project, variables | {"params": params | {"head": params["first"]}})
    with pytest.raises(ColdchainError, match="extra: params/head/bias, params/head/kernel"):
        trace(project)
    params["head"], params["first"]["bias"] = params.pop("last"), np.ones(5, np.float32)
    save(project, {"params": params})
    with pytest.raises(ColdchainError) as caught:
        trace(project)
    missing, extra, misshapen = str(caught.value).splitlines()[1:4]
    assert "params/last/kernel" in missing and "batch_stats/norm/mean" in missing
    assert "params/head/bias" in extra
    assert "params/first/bias is [5] but the model needs [4]" in misshapen


def test_an_optimizer_s_moments_never_stand_in_for_weights(project, linen):
    state = training_state(linen[1])
    del state["params"]["first"]
    save(project, state)
    with pytest.raises(ColdchainError, match="missing: params/first/bias"):
        trace(project)


@pytest.fixture
def nnx_net(project):
    net = project.define(NNX)["net"]
    nnx.update(net, trained(nnx.state(net, (nnx.Param, nnx.BatchStat)[0])), trained(nnx.state(net, nnx.BatchStat)))
    net.eval()
    return net


def pure(net, *kinds):
    return nnx.to_pure_dict(nnx.state(net, nnx.Any(*kinds)))


@pytest.mark.parametrize(
    ("layout", "kind", "source"),
    [
        (nnx.state, "orbax", {}),
        (
            lambda net: {
                "model": nnx.state(net),
                "optimizer": nnx.state(nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.Param)),
            },
            "orbax",
            {"model": "net"},
        ),
        (lambda net: pure(net, nnx.Param, nnx.BatchStat), "msgpack", {"model": "make", "args": {}}),
        (lambda net: pure(net, nnx.Param, nnx.BatchStat), ".", {"model": "make_with", "args": {"depth": 12}}),
        (
            lambda net: {"params": pure(net, nnx.Param), "stats": pure(net, nnx.BatchStat)},
            "msgpack",
            {"args": {"depth": 12}},
        ),
    ],
)
def test_nnx_runs_in_evaluation_mode_with_its_lists_in_order(project, nnx_net, layout, kind, source):
    save(project, layout(nnx_net), kind)
    trace(project, **source)
    project.assert_computes(nnx_net)
    assert project.convert().entries["serving_default"].outputs["output"].shape == (None, 3)


def test_nnx_never_falls_back_on_initial_values(project, nnx_net):
    save(project, pure(nnx_net, nnx.Param))
    with pytest.raises(ColdchainError, match="missing: norm/mean, norm/var"):
        trace(project, "net")
    save(project, pure(nnx_net, nnx.Param, nnx.BatchStat))
    with pytest.raises(ColdchainError, match="extra: layers/11/bias, layers/11/kernel"):
        trace(project, args={"depth": 11})
    project.write(NNX.replace("jnp.arange(3.0)", "jax.random.normal(rngs(), (3,))"))
    with pytest.raises(ColdchainError, match="missing: positions"):
        trace(project)


NNX_PARTS = """
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.stack = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 2))
            self.rnn = nnx.RNN(nnx.GRUCell(3, 4, rngs=rngs))
            self.attention = nnx.MultiHeadAttention(2, 4, dropout_rate=0.5, decode=False, rngs=rngs)
            self.head = nnx.Sequential(nnx.LayerNorm(4, rngs=rngs), nnx.relu, nnx.Linear(4, 4, rngs=rngs))
            self.tied = self.head.layers[2]
            self.gain, self.table = nnx.Param(jnp.array(2.0)), np.arange(4.0)

        def __call__(self, x):
            x = nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.stack, x)
            return self.tied(self.head(self.attention(self.rnn(x[None]))))[0] * self.gain + self.table
"""
LINEN_PARTS = """
    import flax.linen as nn

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            gain, shift = self.param("pair", lambda _: (jnp.ones(()), jnp.ones(4)))
            table = self.variable("tables", "rows", jnp.ones, 4).value
            return nn.remat(nn.Dense)(4)(nn.RNN(nn.LSTMCell(4))(x[None]))[0] * gain + shift * table
"""


@pytest.mark.parametrize("kind", ["orbax", "msgpack"])
def test_nnx_with_stacked_recurrent_and_tied_layers(project, kind):
    net = project.define(NNX_PARTS)["Net"](nnx.Rngs(1))
    net.eval()
    save(project, nnx.state(net) if kind == "orbax" else pure(net, nnx.Param), kind)
    trace(project)
    project.assert_computes(net)


def test_linen_with_lifted_layers_and_a_collection_of_its_own(project):
    net = project.define(LINEN_PARTS)["Net"]()
    variables = trained(jax.eval_shape(net.init, jax.random.key(0), ONES))
    save(project, variables)
    trace(project)
    project.assert_computes(lambda x: net.apply(variables, x))
    save(project, {"params": variables["params"]})
    with pytest.raises(ColdchainError, match="tables"):
        trace(project)


@pytest.mark.parametrize("saved", [(3, 4), (3, 1), (1, 3, 4)])
def test_linen_still_refuses_a_parameter_of_another_shape_inside_a_function(project, saved):
    project.write("""
        import flax.linen as nn

        class Net(nn.Module):
            @nn.compact
            def __call__(self, x):
                return x @ self.param("kernel", nn.initializers.lecun_normal(), (3, 4))

        def f(weights, x):
            return Net().apply({"params": weights}, x)
    """)
    kernel = np.random.default_rng(0).standard_normal(saved, np.float32)
    np.savez(project.folder / "weights.npz", kernel=kernel)
    if saved == (3, 4):
        project.trace({"checkpoint": "weights.npz"}, inputs=X)
        project.assert_computes(lambda x: x @ kernel)
    else:
        with pytest.raises(ColdchainError, match="ScopeParamShapeError"):
            project.trace({"checkpoint": "weights.npz"}, inputs=X)
