"""Later backward passes repeat the steps of the second, and give what the rule itself would."""

import weakref

import pytest

import xkern
from xkern import _dispatch
from xkern.kernels import Gaussian, Linear, Matern, Polynomial

torch = pytest.importorskip("torch")
from xkern._interop import torch_autograd  # noqa: E402
from xkern._interop.torch_program import Diverged  # noqa: E402
from xkern._interop.torch_replay import recorded  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
POINTS = [(7, 3), (5, 3)]


def solved(metric, part):
    return lambda x, y: getattr(xkern.sinkhorn(xkern.PointCloud(x, y, metric), eps=0.5), part)


CASES = {
    "linear": (lambda x, y: xkern.kernel_matrix(Linear(0.5), x, y), [(2, 7, 3), (5, 3)]),
    "polynomial": (
        lambda x, y, gamma, beta: xkern.kernel_matrix(Polynomial(3, gamma, beta), x, y),
        [*POINTS, (), ()],
    ),
    "symmetric": (lambda x, sigma: xkern.kernel_matrix(Matern(sigma), x), [(7, 3), (3,)]),
    "product": (lambda x, y, v: xkern.kernel_matmul(Gaussian(2), x, y, v), [*POINTS, (5, 2)]),
    "exp": (xkern.exp_matmul, [(7, 5), (2, 5), (2, 7), (2, 5)]),
    "scan": (lambda gate, x: xkern.linear_scan(gate, x, axis=1), [(1, 6), (2, 6)]),
    "transport": (lambda cost: xkern.sinkhorn(cost, eps=0.5).value, [(7, 5)]),
    "cosine": (solved("cosine", "value"), POINTS),
    "potential": (solved("sqeuclidean", "f"), POINTS),
}


@pytest.fixture
def rules(monkeypatch):
    """The primitives whose rules have run."""
    seen, pull_back = [], torch_autograd.pull_back

    def spy(library, call, *rest, **keywords):
        seen.append(call.primitive.name)
        return pull_back(library, call, *rest, **keywords)

    monkeypatch.setattr(_dispatch, "_runners", {})
    monkeypatch.setattr(torch_autograd, "pull_back", spy)
    return seen


def gradients(function, tensors, **keywords):
    leaves = [x.requires_grad_() for x in tensors]
    result = function(*leaves)
    seed = torch.arange(1.0, result.numel() + 1).reshape(result.shape).to(result)
    return torch.autograd.grad(result, leaves, seed, **keywords)


def draws(shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    while True:
        yield [(torch.rand(x, generator=generator).double() + 0.5).to(device) for x in shapes]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_a_replay_on_other_values_agrees_with_the_rule(rules, name, device):
    function, shapes = CASES[name]
    values = draws(shapes, device)
    for _ in range(2):
        gradients(function, next(values))
    ran, tensors = len(rules), next(values)
    replayed = gradients(function, tensors)
    assert len(rules) == ran > 0
    wanted = gradients(function, tensors, create_graph=True)
    assert len(rules) > ran
    torch.testing.assert_close(replayed, wanted, rtol=1e-10, atol=1e-12)


def test_numbers_may_change_between_replays(rules):
    x, y = next(draws(POINTS))
    for gamma in (1.0, 2.0, -3.0, 0.5):
        ours = gradients(
            lambda x, y, g=gamma: xkern.kernel_matrix(Polynomial(2, g, g), x, y), [x, y]
        )
        wanted = gradients(lambda x, y, g=gamma: (g * x @ y.T + g) ** 2, [x, y])
        torch.testing.assert_close(ours, wanted)
    assert rules == ["pair_matrix"] * 2


def test_a_tensor_given_twice_is_not_taken_to_be_so_later(rules):
    def scan(gate, x):
        return xkern.linear_scan(gate, x, axis=0)

    gate, x = next(draws([(6,), (6,)]))
    for _ in range(2):
        gradients(lambda z: scan(z, z), [gate])
    replayed = gradients(scan, [gate, x])
    assert rules == ["scan"] * 2
    torch.testing.assert_close(replayed, gradients(scan, [gate, x], create_graph=True))


def test_values_that_take_another_branch_run_the_rule(rules):
    """A large constant is taken out of the costs, whose rounding would otherwise show."""
    function, shapes = CASES["transport"]
    (cost,) = next(draws(shapes))
    cost = (cost * 64).round().float() / 64
    for _ in range(3):
        (wanted,) = gradients(function, [cost])
    (raised,) = gradients(function, [cost.detach() + 1024])
    assert rules == ["sinkhorn_solve"] * 3
    torch.testing.assert_close(raised, wanted, rtol=2e-3, atol=0)


def test_a_replay_asks_its_questions_again():
    def rule(inputs, dispatch):
        library, (x,) = torch_autograd.LIBRARY, inputs
        return [x + 1 if library.decide(lambda z: bool(z > 0), x) else x - 1]

    _, replay = recorded(rule, [torch.tensor(1.0)])
    assert replay.run(torch.tensor(2.0))[0] == 3
    with pytest.raises(Diverged):
        replay.run(torch.tensor(-2.0))


OUTSIDER = torch.ones(3)


def written(x):
    result = torch.empty(3)
    result[:] = x
    return result


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * float(x[0]),
        lambda x: x if x[0] > 0 else -x,
        lambda x: x + OUTSIDER,
        lambda x: torch.add(x, other=x),
        lambda x: torch.from_numpy(x.numpy() * 2),
        written,
    ],
)
def test_what_cannot_be_repeated_has_no_replay(step):
    x = torch.arange(1.0, 4.0)
    (result,), replay = recorded(lambda inputs, _: [step(*inputs)], [x])
    assert replay is None
    assert torch.equal(result, step(x))


def test_a_replay_keeps_writes_and_frees_what_is_read_no_more():
    alive = []

    class Watched(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            alive.append((func.__name__, sum(ref() is not None for ref in made)))
            made.append(weakref.ref(result))
            return result

    def rule(inputs, dispatch):
        x = inputs[0].exp()
        x.cos()
        x[:1].zero_()
        return [x.neg().abs().sqrt()]

    made, x = [], torch.zeros(2)
    _, replay = recorded(rule, [torch.ones(2)])
    with Watched():
        (result,) = replay.run(x)
    assert result.tolist() == [0, 1]
    assert "cos" not in dict(alive)
    assert alive[-1] == ("sqrt", 1)


@pytest.mark.parametrize("device", DEVICES)
def test_shared_numbers_survive_inference_mode_and_hooks_that_free(device, monkeypatch):
    monkeypatch.setattr("xkern._interop.torch_constants._made", {})
    (x, y), k = next(draws(POINTS, device)), Polynomial(2, 0.75, 0.25)

    def emptied(saved):
        copy = saved.detach().clone()
        if saved.ndim == 0:
            saved.data = saved.new_zeros(())
        return copy

    hooks = torch.autograd.graph.saved_tensors_hooks(emptied, lambda saved: saved)
    wanted = gradients(lambda x, y: (0.75 * x @ y.T + 0.25) ** 2, [x, y])
    for context in [torch.inference_mode] * 3 + [lambda: hooks] * 3:
        with context():
            xkern.kernel_matrix(k, x, y)
        found = gradients(lambda x, y: xkern.kernel_matrix(k, x, y), [x, y])
        torch.testing.assert_close(found, wanted)


@pytest.mark.gpu
def test_a_captured_step_keeps_its_numbers_and_its_s(monkeypatch):
    made = {}
    monkeypatch.setattr("xkern._interop.torch_constants._made", made)
    x, y = ((z - 1) / 40 for z in next(draws([(200, 20_000)] * 2, "cuda")))
    leaves, seed = [z.requires_grad_() for z in (x, y)], torch.rand(200, 200).to(x)

    def step():
        matrix = xkern.kernel_matrix(Gaussian(1.5), x, y) + xkern.kernel_matrix(Linear(0.5), x, y)
        return torch.autograd.grad(matrix, leaves, seed)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        wanted = [step() for _ in range(3)][-1]
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    assert made
    for number in made.values():
        number.fill_(7)
    graph.replay()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
