"""Each mistake gets a short error that names the user's function, and leaves `out` alone."""

import numpy as np
import pytest

import xkern
from xkern.testing._check_ufuncs import add, dot, maximum, subtract

X = np.ones((2, 3))
SETTINGS = {"scale": 2}


def reads_a_dict(x):
    return x * SETTINGS["scale"]


def misspelt(x):
    return x + missing  # noqa: F821


def adds_text(x):
    return x + "one"


def forgets_to_return(x):
    if x > 0:
        return x


def returns_two(x):
    return x, x


def overwrites(x, out):
    x[0] = 0


def refuses(x):
    if x > 0:
        raise ValueError
    return x


@pytest.mark.parametrize("signatures", [None, ["f8(f8)"]])
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (reads_a_dict, "SETTINGS"),
        (misspelt, "missing"),
        (adds_text, r"add\(float64, "),
        (forgets_to_return, "without returning"),
        (returns_two, "expected one number"),
    ],
)
def test_a_function_that_cannot_be_compiled(function, cause, signatures):
    out = np.zeros((2, 3))
    with pytest.raises(TypeError, match=f"{function.__name__} cannot be compiled.*{cause}") as info:
        xkern.vectorize(signatures)(function)(X, out=out)
    assert len(str(info.value).replace(__file__, "")) < 250
    assert not out.any()


def declare(*args, **keywords):
    return lambda: xkern.guvectorize(*args, **keywords)(overwrites)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: declare("(n)->()")()(X), TypeError, "overwrites .* writes to an input"),
        (declare("(n)->"), ValueError, "layout of overwrites"),
        (declare("(n?)->()"), ValueError, "layout of overwrites"),
        (declare(["void(f8[:], f8[:])"]), TypeError, "layout of overwrites"),
        (declare("(n),(n)->()"), TypeError, "overwrites has 2 parameters"),
        (declare(["void(f8[:, :], f8[:])"], "(n)->()"), TypeError, "overwrites gives argument 1"),
        (declare(["f8(f8[:], f8[:])"], "(n)->()"), TypeError, "overwrites returns float64"),
        (declare(["void(real[:])"], "(n)->()"), TypeError, "overwrites cannot be read"),
        (declare("(n)->()", target="tpu"), ValueError, "target of overwrites"),
        (declare("(n)->()", forceobj=True), TypeError, "overwrites .* 'forceobj'"),
        (lambda: declare("(n)->(m)")()(X), ValueError, "overwrites cannot tell .* m"),
        (lambda: declare("(4)->()")()(X), ValueError, "overwrites got 3 .* 4 from the layout"),
        (lambda: declare("(m,n)->()")()(X, axis=0), TypeError, "single shared .* overwrites"),
        (lambda: xkern.guvectorize(overwrites), TypeError, "overwrites has no layout"),
        (lambda: xkern.vectorize(identity="0")(refuses), ValueError, "identity of refuses"),
        (lambda: xkern.vectorize(identity=X)(refuses), ValueError, "identity of refuses"),
        (lambda: xkern.vectorize(lambda *xs: 0), TypeError, "plain positional"),
        (lambda: xkern.vectorize(refuses)(X), RuntimeError, "refuses raised"),
        (lambda: xkern.vectorize(refuses).reduce(X), ValueError, "2 inputs; refuses has 1"),
        (lambda: dot(X, X[:, :1]), ValueError, "dot got 1 .* n of y but 3 from x"),
        (lambda: dot(X, 1.0), ValueError, "y has 0 dimensions, but dot"),
        (lambda: dot(X, np.ones((4, 3))), ValueError, "dot got loop dimensions that do not"),
        (lambda: dot(X, X, axis=2), np.exceptions.AxisError, "dot"),
        (lambda: add(X), TypeError, "add takes 2 inputs"),
        (lambda: add(X, X.T), ValueError, r"add got shapes .* x \(2, 3\), y \(3, 2\)"),
        (lambda: add(X, "one"), TypeError, "y is a str"),
        (lambda: add(X, np.ma.ones(3)), TypeError, "masked"),
        (lambda: add(X, X, out=np.zeros(3)), ValueError, r"out has shape \(3,\)"),
        (lambda: add(X, X, out=np.zeros((2, 3), int)), TypeError, "float64 results of add"),
        (lambda: add(X, X, backend="reference"), xkern.BackendError, "needs a compiler"),
        (lambda: maximum.reduce(X[:0]), ValueError, "maximum cannot reduce an empty"),
        (lambda: add.reduce(X[:0], initial=None), ValueError, "add cannot reduce an empty"),
        (lambda: subtract.reduce(X, axis=None), ValueError, "subtract is not reorderable"),
        (lambda: add.reduce(X, axis=(0, -2)), ValueError, "add got the axes"),
        (lambda: add.reduce(X, 0, np.float32), TypeError, "keepdims"),
        (lambda: add.reduce([1, 2], initial=0.5), ValueError, "int64 reduction by add"),
    ],
)
def test_mistakes(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
