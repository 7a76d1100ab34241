"""User functions with derivatives that work in any array library."""

import xkern


@xkern.vectorize(identity=1)
def multiply(x, y):
    return x * y


@multiply.defvjp
def _(cotangent, x, y):
    return multiply(cotangent, y), cotangent * x


@xkern.vectorize
def decay(state, x):
    return 0.5 * state * state + x


decay.defvjp(lambda cotangent, state, x: (cotangent * state, cotangent))


@xkern.guvectorize("(n),(n)->(n),()")
def products(x, y, each, total):
    total[0] = 0
    for i in range(len(x)):
        each[i] = x[i] * y[i]
        total[0] += each[i]


@products.defvjp
def _(cotangents, x, y):
    weight = cotangents[0] + cotangents[1][..., None]
    return weight * y, weight * x


def decayed(x):
    states = [x[0]]
    for row in x[1:]:
        states.append(0.5 * states[-1] ** 2 + row)
    return states


def pairs(xp):
    """Functions of x, of shape (3, 4), and y, of shape (4,), each beside the library's own."""
    return {
        "broadcast": (multiply, lambda x, y: x * y),
        "number": (lambda x, y: multiply(x, 3) + y, lambda x, y: 3 * x + y),
        "outer": (multiply.outer, lambda x, y: x[..., None] * y),
        "one output": (lambda x, y: products(x, y)[1], lambda x, y: x @ y),
        "axis": (lambda x, y: products(x.T, y, axis=0)[0], lambda x, y: (x * y).T),
        "reduce": (
            lambda x, y: multiply.reduce(x + y, axis=None, keepdims=True, initial=2),
            lambda x, y: 2 * (x + y).prod().reshape(1, 1),
        ),
        "left fold": (lambda x, y: decay.reduce(x + y), lambda x, y: decayed(x + y)[-1]),
        "accumulate": (
            lambda x, y: decay.accumulate(x + y),
            lambda x, y: xp.stack(decayed(x + y)),
        ),
    }


CASES = list(pairs(None))
