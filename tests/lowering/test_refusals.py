"""What cannot be converted is refused by name and line, and the list of it is complete."""

import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest
from jax import lax
from lowering.comparing import floats, graph_of, ints

from coldchain.core.errors import UnsupportedError
from coldchain.sources.jax import lowering
from coldchain.sources.jax.lowering.rules.refused import REFUSED
from coldchain.sources.jax.lowering.rules.table import supported
from conformance import support_table


def refusal(function, *inputs):
    with pytest.raises(UnsupportedError) as raised:
        graph_of(function, *inputs)
    return str(raised.value)


def line(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(index for index, code in enumerate(lines) if text in code)}"


def callback(x):
    return jax.pure_callback(np.sin, jax.typeof(x), x)


def test_every_unsupported_primitive_is_named_with_its_line():
    def model(x):
        values = jnp.linalg.eigh(x)[1]
        again = jnp.linalg.eigh(values)[1]
        return lax.fori_loop(0, 100, lambda i, x: callback(x), again)

    with pytest.raises(UnsupportedError) as raised:
        lowering.check(jax.make_jaxpr(model)(floats(3, 3)))
    assert [text.strip().split(": ")[0] for text in str(raised.value).splitlines()[1:]] == [
        f"eigh at {line(model, 'values = ')}",
        f"eigh at {line(model, 'again = ')}",
        f"pure_callback at {line(callback, 'pure_callback')}",
    ]


def test_what_only_a_rule_can_see_has_its_line_too():
    def model(x):
        coarse = lax.reduce_precision(x, 5, 1)
        return jax.scipy.linalg.qr(coarse, pivoting=True)

    message = refusal(model, floats(3, 3))
    assert f"reduce_precision at {line(model, 'coarse = ')}: it keeps fewer" in message
    assert f"qr at {line(model, 'pivoting')}: pivoting" in message


def test_a_type_that_a_rule_lacks_is_named():
    assert "cholesky" in (message := refusal(lambda x: jnp.linalg.cholesky(x * 1j).real, floats(2, 2)))
    assert "complex numbers" in message
    assert "float8_e4m3fn" in refusal(lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype), floats(2))


def test_complex_numbers_and_keys_cannot_leave_a_model():
    assert "real and imaginary parts" in refusal(jnp.fft.fft, floats(4))
    assert "key_data" in refusal(lambda seed: jax.random.key(seed[0]), ints(1))


def test_dead_code_and_printing_are_no_obstacle():
    def model(x):
        jax.debug.print("{}", callback(x))
        used, _ = lax.scan(lambda total, row: (total + row, callback(row)), x[0], x)
        return jax.jit(lambda x: (x, callback(x)))(used)[0]

    assert graph_of(model, floats(100, 2)).outputs["y0"].op == "StatelessWhile"


def test_an_unsupported_decomposition_of_constants_is_computed_while_converting():
    graph = graph_of(lambda x: x * jnp.linalg.eigvalsh(jnp.diag(jnp.arange(3.0, 0, -1))), floats(3))
    np.testing.assert_allclose(graph.outputs["y0"].node.inputs[1].node.attrs["value"], [1, 2, 3])


def test_every_primitive_is_lowered_or_refused():
    script = (  # in a process of its own, since what other tests import would add to the list
        "import gc, flax.linen, flax.nnx, jax.scipy.signal, jax.experimental.jax2tf, jax.extend.core as core\n"
        "print(*(x.name for x in gc.get_objects() if issubclass(type(x), core.Primitive)))"
    )
    primitives = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    lowered = {name for names in supported().values() for name in names}
    assert len(primitives) > 200
    assert primitives - lowered - set(REFUSED) == set()
    assert lowered.isdisjoint(REFUSED)


def test_the_page_of_supported_primitives_is_current():
    page = support_table.PAGE.read_text()
    assert page == support_table.updated(page), "run python -m conformance.support_table"
