"""`defvjp` under torch's autograd, its function transforms and its compiler."""

import pytest

import xkern
from support.ufuncs import CASES, decay, multiply, pairs, products
from xkern.testing._check_ufuncs import add

torch = pytest.importorskip("torch")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def draw(*shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    made = (torch.rand(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    return [x.to(device).requires_grad_() for x in made]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_gradients_plain_and_mapped(case, device):
    xs, y = draw((2, 3, 4), 4, device=device)

    def gradients(f):
        plain = torch.autograd.grad(f(xs[0], y).sin().sum(), (xs, y))
        mapped = torch.func.grad(lambda *a: torch.vmap(f, (0, None))(*a).sin().sum(), (0, 1))
        return plain, mapped(xs, y)

    torch.testing.assert_close(*map(gradients, pairs(torch)[case]))


def test_second_and_forward_derivatives():
    assert torch.autograd.gradgradcheck(multiply, draw((3, 4), 4))
    assert torch.autograd.gradcheck(multiply, draw((3, 4), 4), check_forward_ad=True)


def test_an_empty_reduction_has_an_empty_gradient():
    (x,) = draw((0, 2))
    assert torch.autograd.grad(multiply.reduce(x).sum(), x)[0].shape == (0, 2)


def test_differentiating_without_a_rule_raises():
    (x,) = draw(3)
    for result in (add(x, x), add.reduce(x)):
        with pytest.raises(NotImplementedError, match=r"add\.defvjp"):
            result.sum().backward()
    with torch.no_grad():
        assert not add(x, x).requires_grad
    with pytest.raises(ValueError, match="gradients are recorded"):
        multiply(x, x, out=torch.empty_like(x))


@pytest.mark.parametrize(
    ("rule", "words"),
    [(lambda g, x: (g, g), "returned 2 gradients"), (lambda g, x: g[:2], r"the shape \(2,\)")],
)
def test_a_faulty_rule(rule, words):
    @xkern.vectorize
    def same(x):
        return x

    same.defvjp(rule)
    with pytest.raises(ValueError, match=f"same.*{words}"):
        same(*draw(3)).sum().backward()


def test_compiled_as_one_graph():
    def loss(f, x, y):
        return multiply.reduce(products(f(x, 2.0), y)[1]) + f(x, y).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    other = xkern.vectorize(lambda x, y: x - y)
    other.defvjp(lambda g, x, y: (g, -g))
    for f, shape in [(decay, (3, 4)), (other, (3, 4)), (other, (5, 6))]:
        x, y = draw(shape, shape[1])
        got, expected = compiled(f, x, y), loss(f, x, y)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(z, (x, y)) for z in (got, expected)))


@pytest.mark.gpu
def test_a_call_follows_the_current_stream():
    x = torch.zeros(1 << 20, device="cuda")
    add.reduce(add(x, 1.0))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x += 1
        assert add.reduce(add(x, 1.0)).item() == 1 << 21
