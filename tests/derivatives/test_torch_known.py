"""A known call with numbers for parameters notices whatever differs in either of its passes."""

import pytest

import xkern
from xkern import _dispatch
from xkern.kernels import Linear, Polynomial

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from xkern._interop.torch_constants import shared  # noqa: E402

CASES = {
    "linear": (
        lambda x, y, v, a=0.5: xkern.kernel_matrix(Linear(a), x, y),
        lambda x, y, v, a=0.5: a * x @ y.T,
    ),
    "product": (
        lambda x, y, v, a=0.5: xkern.kernel_matmul(Polynomial(2, a, 1), x, y, v),
        lambda x, y, v, a=0.5: (a * x @ y.T + 1) ** 2 @ v,
    ),
}


class Step:
    """Every array is square, so that a transpose has the same shape."""

    def __init__(self, name, device):
        self.ours, self.plain = self.both = CASES[name]
        generator = torch.Generator().manual_seed(0)
        *leaves, self.seed = torch.randn(4, 6, 6, generator=generator).double().to(device)
        self.leaves = [x.clone().requires_grad_() for x in leaves]

    def pull(self, result, seed=None, **keywords):
        wanted = [x for x in self.leaves if x.requires_grad]
        seed = self.seed if seed is None else seed
        return torch.autograd.grad(result, wanted, seed, allow_unused=True, **keywords)

    def check(self, *numbers, **keywords):
        for _ in range(5):
            results = (function(*self.leaves, *numbers) for function in self.both)
            torch.testing.assert_close(*((z, self.pull(z, **keywords)) for z in results))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=CASES)
def step(request, device, monkeypatch):
    monkeypatch.setattr(_dispatch, "_runners", {})
    found = Step(request.param, device)
    found.check()
    return found


def test_inference_mode_records_nothing_even_with_gradients_enabled(step, monkeypatch):
    expected = step.plain(*step.leaves)
    for _ in "known", "unknown":
        with torch.inference_mode(), torch.enable_grad():
            results = [step.ours(*step.leaves) for _ in range(4)]
        assert not any(z.requires_grad for z in results)
        torch.testing.assert_close(results, [expected] * 4)
        step.check()
        monkeypatch.setattr(_dispatch, "_runners", {})


def test_it_goes_straight_to_the_replay_with_new_numbers(step, monkeypatch):
    monkeypatch.setattr("xkern._interop.torch_known.pull", None)
    step.check(-3.0)
    first, second = (step.ours(*step.leaves, a) for a in (2.0, 7.0))
    for result, a in (first, 2.0), (second, 7.0):
        torch.testing.assert_close(step.pull(result), step.pull(step.plain(*step.leaves, a)))


def test_a_linear_matrix_on_the_host_goes_back_in_native_calls(monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(_dispatch, "_runners", {})
    step = Step("linear", "cpu")
    step.check()
    result, wanted = step.ours(*step.leaves), step.pull(step.plain(*step.leaves))
    monkeypatch.setattr(result.grad_fn.known[0], "replays", None)
    torch.testing.assert_close(step.pull(result), wanted)


def test_cotangents_of_other_layouts(step):
    shifted = torch.cat([step.seed[0, :1], step.seed.flatten()])[1:].view(6, 6)
    negated = torch._neg_view(step.seed)
    for seed in step.seed.T, negated, shifted, step.seed[0].expand(6, 6), step.seed.flip(0), None:
        step.check(seed=seed)


def test_batched_cotangents(step):
    step.check(seed=torch.stack([step.seed, step.seed.T]), is_grads_batched=True)


def test_other_leaves_and_modes(step):
    step.leaves[0].requires_grad_(False)
    step.check()
    for _ in range(3):
        with torch.no_grad():
            assert not step.ours(*step.leaves).requires_grad
        step.check()


def test_a_leaf_that_needed_no_gradient_in_forward_does_not_spoil_the_next_step(step):
    x, y, _ = step.leaves
    for _ in range(5):
        x.requires_grad_(False)
        results = [function(*step.leaves) for function in step.both]
        x.requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(z, y, step.seed) for z in results))
    step.check()


def test_points_that_change_between_the_passes(step):
    x = step.leaves[0]
    result, wanted = step.ours(*step.leaves), step.pull(step.plain(*step.leaves))
    x.data = x.data.T.contiguous().T
    torch.testing.assert_close(step.pull(result, retain_graph=True), wanted)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step.pull(result)


def test_a_missing_cotangent_gives_no_gradient(step):
    class Cut(torch.autograd.Function):
        forward = staticmethod(lambda _, z: z.clone())
        backward = staticmethod(lambda _, seed: None)

    for _ in range(5):
        assert step.pull(Cut.apply(step.ours(*step.leaves))) == (None,) * 3


def test_backward_can_be_recorded(step):
    def second(function):
        seed = step.seed.clone().requires_grad_()
        *_, last = (
            x for x in step.pull(function(*step.leaves), seed, create_graph=True) if x is not None
        )
        return torch.autograd.grad(last.square().sum(), (seed, step.leaves[0]))

    torch.testing.assert_close(*map(second, step.both))


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_during_which_the_call_becomes_known(name, device, monkeypatch):
    monkeypatch.setattr(_dispatch, "_runners", {})
    step = Step(name, device)
    for _ in range(3):
        found = step.pull(checkpoint(step.ours, *step.leaves, use_reentrant=False))
        torch.testing.assert_close(found, step.pull(step.plain(*step.leaves)))


@pytest.mark.gpu
def test_each_stream_has_its_own_numbers(monkeypatch):
    monkeypatch.setattr(_dispatch, "_runners", {})
    step, used = Step("product", "cuda"), []

    def spy(*given):
        used.append(shared(*given))
        return used[-1]

    monkeypatch.setattr("xkern._interop.torch_program.shared", spy)
    step.check()

    def addresses():
        start = len(used)
        step.check()
        return {x.data_ptr() for x in used[start:]}

    first = addresses()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert first and first.isdisjoint(addresses())
