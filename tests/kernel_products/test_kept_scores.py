"""torch's forward pass keeps s for the backward pass, within one allowance for the process."""

import contextlib
import dataclasses

import numpy as np
import pytest

pytest.importorskip("hypothesis")
pytest.importorskip("torch")

import torch

import xkern
from support.backends import installed
from support.cuda_emulator import emulating
from support.cupy_ways import EMULATED
from xkern import _dispatch
from xkern._interop import torch_keeping
from xkern._options import resolve
from xkern._primitives.pairs import Profile, matmul_call, matrix_call
from xkern.kernels import Gaussian, Linear, Polynomial
from xkern.testing._pair_oracle import Expected
from xkern.testing._pair_problems import _AXES, CLOUDS, DISTANCES, DOTS, make_problem
from xkern_cupy_rawkernel import _gradient_choice
from xkern_numba_cpu import _pair_keeping, _pair_wide

GPUS = [pytest.param("emulated", marks=EMULATED), pytest.param("cuda", marks=pytest.mark.gpu)]
DEVICES = ["cpu", GPUS[1]]
LAPLACIAN, CUBIC = Profile("laplacian"), Profile("polynomial", 3)
X, Y, V = 0, 1, 7


@pytest.fixture(autouse=True)
def primitives(monkeypatch):
    """Small calls keep s too. Gives the backend that has planned each primitive."""
    seen, prepare = {}, _dispatch.prepare

    def spy(call, *rest):
        runner = prepare(call, *rest)
        seen[call.primitive.name] = runner.backend
        return runner

    monkeypatch.setattr(_dispatch, "_runners", {})
    monkeypatch.setattr(_dispatch, "prepare", spy)
    monkeypatch.setattr(torch_keeping, "_alive", {})
    monkeypatch.setattr(_pair_keeping, "_pays", lambda *_: True)
    monkeypatch.setattr(_gradient_choice, "_pays", lambda *_: True)
    monkeypatch.setattr(_gradient_choice, "_KEEPING_LAUNCHES", -(10**9))
    return seen


def verify(machine, primitives, problem, needed=(X, Y), symmetric=False):
    """Checks a training step by the bounds. `problem` is a gradient, with W for a matrix."""
    x, y, sigma, gamma, beta, _, _, v, g, w = problem.operands
    device, types = "cuda" if machine == "cuda" else "cpu", (problem.dtype, problem.working)
    tensors = [None if z is None else torch.tensor(z, device=device) for z in problem.operands]
    tensors[Y] = tensors[X if symmetric else Y]
    labels = [None if z is None else tuple(axes) for z, axes in zip(tensors, _AXES, strict=True)]
    if v is None:
        call = matrix_call(problem.profile, labels[:7], tuple("gij"), *types, symmetric=symmetric)
    else:
        call = matmul_call(problem.profile, labels[:8], tuple("git"), *types)
    leaves = [tensors[at].requires_grad_() for at in needed]
    with emulating() if machine == "emulated" else contextlib.nullcontext() as backend:
        options = resolve({"backend": backend})
        (result,) = _dispatch.run(call, tensors[: len(call.operands)], options)
        found = torch.autograd.grad(result, leaves, tensors[9 if v is None else 8])
    forward = primitives[f"{call.primitive}_keeping"]
    gradient = "pair_scaled_gradient_given" if machine == "cpu" else "pair_gradient_given"
    assert primitives["pair_matmul_given" if needed == (V,) else gradient] == forward

    form = "symmetric" if symmetric else "matrix" if v is None else "matmul"
    dataclasses.replace(problem, form=form).check([result.detach().cpu().numpy()])
    mirrored = [y, x, sigma, gamma, beta, None, None, g, v, None if w is None else w.mT]
    scale = (
        gamma.astype(float)[:, None, None] if sigma is None else 2 / sigma.astype(float)[:, None]
    )

    def expected(at):
        side = dataclasses.replace(
            problem,
            form="matmul" if at == V else "moment",
            operands=problem.operands if at == X else mirrored,
        )
        (value, bound), factor = side.expected(slice(None))[0], 1 if at == V else scale
        return np.array([value * factor, bound * abs(factor)])

    for at, gradient in zip(needed, found, strict=True):
        parts = [expected(at), *([expected(Y)] if symmetric else [])]
        value, bound = sum(parts)
        bound += 2 * np.finfo(problem.dtype).eps * sum(abs(part[0]) for part in parts)
        Expected(value, bound).verify(gradient.cpu().numpy(), problem.dtype)


def drawn(form, profile, sizes=(2, 37, 70, 67, 1), cloud="normal", dtype="float64", **more):
    return make_problem(np.random.default_rng(3), form, profile, sizes, cloud, dtype, **more)


@pytest.mark.parametrize("machine", ["cpu", *GPUS])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_cloud_meets_the_bound(machine, primitives, dtype):
    for cloud in CLOUDS:
        problem = drawn("gradient of W", LAPLACIAN, cloud=cloud, dtype=dtype, per_feature=True)
        verify(machine, primitives, problem)


@pytest.mark.parametrize("machine", DEVICES)
@pytest.mark.parametrize("profile", [*DISTANCES, *DOTS[1:]], ids=lambda profile: profile.name)
def test_every_profile(machine, primitives, profile):
    cloud = "normal" if profile in DOTS else "duplicates"
    problem = drawn("gradient of W", profile, cloud=cloud, dtype="float32")
    verify(machine, primitives, problem, (Y,))
    verify(machine, primitives, problem.with_hints((), True), (X,), symmetric=True)


@pytest.mark.parametrize("machine", DEVICES)
def test_half_precision(machine, primitives):
    verify(machine, primitives, drawn("gradient of W", CUBIC, dtype="float16"))


@pytest.mark.parametrize("machine", ["cpu", *GPUS])
def test_each_block_finds_its_part_of_s(machine, primitives, monkeypatch):
    monkeypatch.setattr("xkern_cupy_rawkernel._pair_blocks._LONGEST", 128)
    monkeypatch.setattr("xkern_numba_cpu._sheets.layout._LONGEST", 128)
    problem = drawn("gradient of W", LAPLACIAN, (2, 135, 259, 67, 1), "duplicates")
    verify(machine, primitives, problem)
    verify(machine, primitives, problem.with_hints((), True), (X,), symmetric=True)


@pytest.mark.parametrize("profile", [LAPLACIAN, CUBIC], ids=lambda profile: profile.name)
@pytest.mark.parametrize("needed", [(X, Y, V), (X,), (V,)], ids=str)
@pytest.mark.parametrize("vectors", [1, 9])
@pytest.mark.parametrize("machine", DEVICES)
def test_products(machine, primitives, profile, needed, vectors):
    verify(machine, primitives, drawn("gradient", profile, (2, 37, 70, 67, vectors)), needed)


@pytest.fixture
def wide(monkeypatch):
    """Gets whether each product from s has gone across its vectors."""
    taken, plan = [], _pair_wide.plan

    def spy(*given):
        taken.append(bool(found := plan(*given)))
        return found

    monkeypatch.setattr(_pair_wide, "plan", spy)
    return taken


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("profile", [LAPLACIAN, CUBIC], ids=lambda profile: profile.name)
def test_very_many_vectors(primitives, wide, profile, dtype):
    verify("cpu", primitives, drawn("gradient", profile, (2, 37, 201, 9, 259), dtype=dtype), (V,))
    assert wide == [True, True]


@pytest.mark.parametrize(("points", "across"), [(2000, True), (9000, False)])
def test_very_many_vectors_of_small_terms_after_a_large_one(primitives, wide, points, across):
    """Each term, or the sum of each run, is just under half a unit in the last place."""
    problem = drawn("gradient", LAPLACIAN, (1, 200, points, 3, 256), dtype="float32")
    x, y, *_, v, _, _ = problem.operands
    x[:], y[:], v[:] = 0, 0, 0.99 * 2.0**-24 / (1 + np.arange(256) % 70)
    v[:, 0] = 1
    verify("cpu", primitives, problem, (V,))
    assert wide[0] == across


@pytest.mark.parametrize("machine", GPUS)
@pytest.mark.parametrize("share", [0, 1e9])
def test_both_products_from_s_in_place_and_by_panels(machine, primitives, monkeypatch, share):
    monkeypatch.setattr("xkern_cupy_rawkernel._weight_products._SHARES", {"float64": share})
    verify(machine, primitives, drawn("gradient", LAPLACIAN, (2, 37, 70, 67, 3)), (V,))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(1, 20_001, 9, 67, 1), (1, 3, 40_001, 67, 130), (1, 1, 50, 67, 2)], ids=str
)
def test_long_products(primitives, sizes):
    for needed in (V,), (X, Y, V):
        verify("cuda", primitives, drawn("gradient", LAPLACIAN, sizes), needed)


def points(*shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randn(x, generator=generator, dtype=torch.float64) / 4 for x in shapes)
    return [x.to(device).requires_grad_() for x in drawn]


def kept_bytes():
    return sum(torch_keeping._alive.values())


def gaussian(x, y, sigma):
    return ((x[..., :, None, :] - y[..., None, :, :]) / sigma).square().sum(-1).mul(-0.5).exp()


CASES = {
    "numbers": (lambda x, y: xkern.kernel_matrix(Gaussian(2), x, y), lambda *z: gaussian(*z, 2)),
    "sigma": (
        lambda x, y, s: xkern.kernel_matrix(Gaussian(s + 2), x, y),
        lambda x, y, s: gaussian(x, y, s + 2),
    ),
    "polynomial": (
        lambda x, y, a, b: xkern.kernel_matrix(Polynomial(2, a, b), x, y),
        lambda x, y, a, b: (a * x @ y.mT + b) ** 2,
    ),
    "product": (
        lambda x, y, v: xkern.kernel_matmul(Gaussian(2), x, y, v),
        lambda x, y, v: gaussian(x, y, 2) @ v,
    ),
}
POINTS = (7, 20), (5, 20)
SHAPES = [
    ("numbers", POINTS),
    ("numbers", [(3, 1, 7, 20), (2, 5, 20)]),
    ("sigma", [*POINTS, ()]),
    ("sigma", [*POINTS, (20,)]),
    ("polynomial", [*POINTS, (), ()]),
    ("product", [*POINTS, (5,)]),
    ("product", [*POINTS, (3, 5, 2)]),
    ("product", [(3, 1, 7, 20), (5, 20), (2, 5, 2)]),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "shapes"), SHAPES, ids=str)
def test_first_and_repeated_steps_agree_with_autograd(name, shapes, device):
    for step in range(4):
        leaves = [(x * (1 + step / 4)) for x in points(*shapes, device=device)]
        results = [function(*leaves) for function in CASES[name]]
        seed = torch.rand_like(results[0])
        found, wanted = ((z, torch.autograd.grad(z, leaves, seed)) for z in results)
        torch.testing.assert_close(found, wanted, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("device", DEVICES)
def test_s_lives_until_the_last_backward_pass_and_is_not_changed(device):
    x, y = points(*POINTS, device=device)
    for _ in range(3):
        loss = xkern.kernel_matrix(Gaussian(), x, y).mul_(3).sum()
        first = torch.autograd.grad(loss, (x, y), retain_graph=True)
        assert kept_bytes() == 7 * 5 * 8
        torch.testing.assert_close(torch.autograd.grad(loss, (x, y)), first, rtol=0, atol=0)
        assert kept_bytes() == 0
    matrix = xkern.kernel_matrix(Gaussian(), x, y)
    assert kept_bytes() > 0
    del matrix
    assert kept_bytes() == 0


def test_calls_beyond_the_allowance_keep_nothing(monkeypatch):
    monkeypatch.setattr(torch_keeping, "ALLOWANCE", 2 * 7 * 5 * 8)
    x, y = points(*POINTS)
    loss = sum(xkern.kernel_matrix(Gaussian(), x, y).sum() for _ in range(5))
    assert kept_bytes() == torch_keeping.ALLOWANCE
    found, wanted = (torch.autograd.grad(z, x) for z in (loss, 5 * gaussian(x, y, 1).sum()))
    torch.testing.assert_close(found, wanted)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.autograd.graph.save_on_cpu,
        deterministic,
        lambda: xkern.options(max_memory="1GiB"),
        lambda: xkern.options(backend="reference"),
    ],
)
def test_where_nothing_is_kept(context):
    x, y = points(*POINTS)
    for _ in range(3):
        with context():
            matrix = xkern.kernel_matrix(Gaussian(), x, y)
        assert kept_bytes() == 0
        torch.testing.assert_close(xkern.kernel_matrix(Gaussian(), x, y), matrix)


def test_a_linear_kernel_keeps_nothing():
    matrix = xkern.kernel_matrix(Linear(), *points(*POINTS))
    assert matrix.grad_fn and kept_bytes() == 0


@pytest.mark.parametrize("offered", ["pair_matrix", "pair_gradient"])
def test_a_plugin_that_keeps_nothing_still_gets_its_calls(primitives, offered):
    with installed("first", None, namespaces=None) as backend:
        backend.planners.clear()
        backend.planners[offered] = f"xkern_numba_cpu._planners.{offered}:plan"
        loss = xkern.kernel_matrix(Gaussian(), *points(*POINTS)).sum()
        assert kept_bytes() == 0
        loss.backward()
    assert primitives[offered] == "first"


def test_a_large_side_that_needs_no_gradient_gets_none(primitives, monkeypatch):
    monkeypatch.setattr("xkern._primitives.pairs_derivative._SMALL", 50)
    x, y = points(*POINTS)
    found, wanted = (torch.autograd.grad(f(x, y.detach()).sum(), x) for f in CASES["numbers"])
    torch.testing.assert_close(found, wanted)
    assert "pair_moment" in primitives and not any("gradient" in name for name in primitives)


def test_a_call_counts_against_the_allowance_while_it_runs(monkeypatch):
    seen, plan = [], _pair_keeping.plan

    def watched(spec):
        found = plan(spec)
        return dataclasses.replace(found, run=lambda *z: (seen.append(kept_bytes()), found.run(*z)))

    monkeypatch.setattr("xkern_numba_cpu._planners.pair_matrix_keeping.plan", watched)
    xkern.kernel_matrix(Gaussian(), *points(*POINTS))
    assert seen == [7 * 5 * 8]


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("name", "shapes"), SHAPES[:6], ids=str)
def test_a_backend_may_decline_the_gradient_from_s(primitives, monkeypatch, name, shapes, fixed):
    for planner in "pair_gradient_given", "pair_scaled_gradient_given":
        path = f"xkern_numba_cpu._planners.{planner}.plan"
        monkeypatch.setattr(path, lambda _: xkern.plugin.Decline("no"))
    leaves = points(*shapes)
    leaves[2:] = (z.requires_grad_(not fixed) for z in leaves[2:])
    wanted = [z for z in leaves if z.requires_grad]
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*leaves).sum(), wanted) for f in CASES[name])
    )
    assert {by for used, by in primitives.items() if "gradient_given" in used} == {"reference"}


def test_second_derivatives_do_not_take_s_for_a_constant():
    def second(function):
        x, y, v = points(*POINTS, (5,))
        (gradient,) = torch.autograd.grad(function(x, y, v).sum(), v, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), (x, y))

    torch.testing.assert_close(*map(second, CASES["product"]))
