import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import stablenum as sn
from tests.support import blamed

pytestmark = pytest.mark.usefixtures("driver")
XS = jnp.array([4.0, 1.0, -3.0, 9.0, -5.0])


def root(x):
    return jnp.sqrt(x)  # guilty


@pytest.mark.parametrize(("reverse", "position"), [(False, 2), (True, 4)])
def test_scan(reverse, position):
    origin = blamed(lambda xs: lax.scan(lambda c, x: (c + root(x), None), 0.0, xs, reverse=reverse)[0], XS)
    assert (origin.iteration, origin.operands) == ((position,), (XS[position],))


def test_the_iteration_is_the_one_that_reached_the_output():
    origin = blamed(lambda xs: lax.map(root, xs)[3:], XS)
    assert (origin.iteration, origin.operands) == ((4,), (-5,))


def test_an_earlier_iteration_beats_an_earlier_line():
    def body(total, pair):
        total += jnp.log(pair[0])
        return total + root(pair[1]), None

    pairs = jnp.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0]])
    assert blamed(lambda xs: lax.scan(body, 0.0, xs)[0], pairs).iteration == (1,)


def test_while_inside_switch_inside_fori():
    def count_down(x):
        return lax.while_loop(lambda c: c[0] > -1, lambda c: (c[0] - 1, c[1] + root(c[0] - 0.5)), (x, 0.0))[1]

    def f(xs):
        return lax.fori_loop(0, 3, lambda i, c: c + lax.switch(i, [jnp.sin, jnp.cos, count_down], xs[i]), 0.0)

    assert blamed(f, jnp.array([1.0, 1.0, 3.0])).iteration == (2, 3)


def test_a_lane_of_a_vmapped_while_that_has_finished_is_not_blamed():
    def f(x):
        return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] + root(c[0] - 1)), (x, 0.0))[1]

    origin = blamed(jax.vmap(f), jnp.array([1.0, 3.5]))
    assert (origin.iteration, origin.index) == ((3,), (1,))


def test_the_backward_pass_of_a_scan_gives_the_forward_iteration():
    def loss(xs):
        return lax.scan(jax.checkpoint(lambda c, x: (c + root(x), None)), 0.0, xs)[0]

    origin = blamed(jax.grad(loss), jnp.array([1.0, 0.0, 4.0, 9.0]))
    assert (origin.phase, origin.iteration) == ("backward", (1,))


def test_custom_jvp_rule():
    @jax.custom_jvp
    def f(x):
        return x * x

    @f.defjvp
    def rule(primals, tangents):
        slope = 2 * f(*primals) / primals[0]  # guilty
        return f(*primals), slope * tangents[0]

    assert blamed(jax.grad(f), 0.0).phase == "backward"


def test_custom_vjp_rule():
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (ct * root(x),))

    def loss(x):
        return f(x).sum()  # guilty

    assert blamed(jax.grad(loss), XS).phase == "backward"


def test_custom_linear_solve_and_custom_root():
    def solve(b):
        return lax.custom_linear_solve(lambda x: 2 * x, b, lambda _, b: root(b) ** 2 / 2, symmetric=True)

    def find(b):
        return lax.custom_root(lambda x: x * x - b, b, lambda _, guess: root(guess), lambda g, y: y / g(1.0))

    assert blamed(solve, XS).index == (2,)
    blamed(find, -1.0)


def test_only_the_branch_for_this_platform_runs():
    blamed(functools.partial(lax.platform_dependent, rocm=jnp.log, default=root), XS)


def test_a_harmless_nan_in_every_iteration_does_not_hide_other_masked_faults():
    def f(xs):
        ys = lax.map(lambda x: jnp.where(x > 0, jnp.log(x), 0.0), xs)
        return jnp.where(ys > 1, jnp.sqrt(ys - 1), 0.0)

    masked = sn.diagnose(f, jnp.full(50, -1.0).at[0].set(1)).masked
    assert [(o.primitive, o.iteration) for o in masked] == [("log", (1,)), ("sqrt", ())]
