"""What the machine code may touch, what it lets run beside it, and which processors it suits."""

import ctypes
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from jax import lax

from probprim.native import executable
from probprim.native.dispatch import MOST_ELEMENTS
from probprim.native.llvm import machine
from probprim.native.llvm.machine import Machine

from .oracle import assert_like_xla, assert_same, extremes, natively

pytestmark = pytest.mark.usefixtures("x64")

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def fenced(shape, dtype, at_end):
    """Returns an array that begins or ends at a page which no process may read or write."""
    count, page = int(np.prod(shape)), mmap.PAGESIZE
    size = count * np.dtype(dtype).itemsize
    inside = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for fence in (0, page + inside):
        assert _protect(memory.ctypes.data + fence, page, 0) == 0
    start = page + (inside - size) * at_end
    return memory[start : start + size].view(dtype).reshape(shape)


def indexing(table, places):
    rows = [table.at[places].get(mode=mode) for mode in ("clip", "fill")]
    sums = [table.at[places].add(1.0), table.T.at[places, places].max(2.0, mode="clip")]
    slices = lax.map(lambda i: lax.dynamic_slice(table, (i, -i), (2, 3)).sum(), places)
    written = lax.scan(lambda x, i: (lax.dynamic_update_slice(x, x[:2], (i, i)), 0), table, places)
    branch = lax.switch(places[-1], [jnp.sum, jnp.max], table)
    return rows, sums, slices, written[0], branch, jnp.argsort(table, 0), places // places[::-1]


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), [((7, 3), "int32"), ((37, 19), "int64")])
def test_wild_indices_touch_nothing_outside_the_buffers(shape, dtype, at_end):
    """A read or a write past either end of an argument or a result would end the process."""
    given = np.random.default_rng(0).normal(size=shape), extremes(dtype)
    compiled, args = natively(indexing, *given), [fenced(x.shape, x.dtype, at_end) for x in given]
    for inside, x in zip(args, given):
        inside[...] = x
    numpy = mock.Mock(wraps=np, uint8=np.uint8, empty=lambda *x: fenced(*x, at_end))
    with mock.patch.object(executable, "np", numpy):
        found = compiled(*args)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(jax.jit(indexing)(*given))):
        assert_same(one, other, floor=10)


def test_arguments_of_another_shape_are_refused():
    with pytest.raises(TypeError, match="other shapes"):
        natively(jnp.sum, np.ones(9))(np.ones(8))


def long_loop(x):
    return lax.fori_loop(0, 3 * 10**7, lambda _, x: x * 0.5 + 1, x)


def test_python_runs_while_the_code_does():
    """With so long an interval, this thread runs only if the other gives up the GIL itself."""
    compiled, results, has_begun = natively(long_loop, 0.0), [], threading.Event()
    thread = threading.Thread(target=lambda: has_begun.set() or results.append(compiled(0.0)))
    usual = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        thread.start()
        has_begun.wait()
        was_running = not results
    finally:
        sys.setswitchinterval(usual)
        thread.join()
    assert was_running
    assert results == [2.0]


def test_threads_share_no_memory():
    rows = np.random.default_rng(0).normal(size=(16, 5000))
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(natively(jnp.sort, rows[0]), rows))
    np.testing.assert_array_equal(found, np.sort(rows))


def varied(key, x, places):
    def density(x):
        terms = jax.scipy.special.gammaln(x * x + 1) + jax.nn.softplus(x[places]) + jnp.sin(x)
        return terms.sum() + jnp.linalg.slogdet(jnp.outer(x, x) + jnp.eye(len(x)))[1]

    narrow = jnp.exp(x.astype(jnp.float32)).cumsum()
    return jax.value_and_grad(density)(x), jax.random.normal(key, x.shape), jnp.sort(x), narrow


ARGUMENTS = (jax.random.key(0), np.linspace(-2, 2, 37), np.arange(37)[::-1] % 11)
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
OLDER = [Machine(X86, "haswell", "+avx,+avx2,+fma"), Machine(X86, "x86-64", "")]


@pytest.mark.parametrize(
    ("processor", "present", "absent"),
    [
        (OLDER[0], "%ymm", "%zmm"),
        (OLDER[1], "%xmm", "%ymm"),
        (Machine(ARM, "neoverse-n1", "+neon"), ".2d", "%xmm"),
        (Machine("arm64-apple-darwin23.0.0", "apple-m1", ""), ".2d", "%xmm"),
    ],
    ids=lambda x: getattr(x, "cpu", ""),
)
def test_the_code_compiles_for_other_processors(processor, present, absent):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    closed = jax.jit(varied).trace(*ARGUMENTS).lojax.jaxpr
    module = llvm.parse_assembly(executable.assemble(closed, processor, MOST_ELEMENTS).text)
    module.triple = processor.triple
    module.verify()
    code = processor.code_generator().emit_assembly(module)
    assert present in code
    assert absent not in code


@pytest.mark.parametrize("processor", OLDER, ids=lambda x: x.cpu)
def test_narrower_vectors_give_the_same_results(processor, monkeypatch):
    if "+avx2" not in machine.host().features:
        pytest.skip("This processor cannot run that code.")
    older = processor._replace(triple=machine.host().triple)
    monkeypatch.setattr(machine, "host", lambda: older)
    assert_like_xla(varied, *ARGUMENTS, ulps=1000, floor=1)


def test_code_that_is_not_hot_gives_the_same_results():
    cold = natively(varied, *ARGUMENTS, is_hot=False)
    for one, other in zip(*(jax.tree.leaves(f(*ARGUMENTS)) for f in (cold, jax.jit(varied)))):
        assert_same(one, other, ulps=1000, floor=1)
