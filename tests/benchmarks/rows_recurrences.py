"""linear_scan and rrnn, on standard normal gates and inputs."""

import functools
import importlib

import numpy as np

import xkern
from benchmarks import scan_peers
from benchmarks.harness import Contest, Row
from benchmarks.rows_exp_matmul import to_numpy

EPS = 2.0**-23
SAMPLED_VALUES = 2**21
SMALL_CALLS = 100


def inputs(shape, device, count=2):
    import torch

    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, device=device) for _ in range(count)]


@functools.cache
def exact_scan():
    """Along the rows of float64 arrays: the states, and the E of the accuracy bound."""
    import numba

    @numba.njit
    def scan(gate, x):
        states, scales = np.empty_like(x), np.empty_like(x)
        for row in range(len(x)):
            state = size = scale = 0.0
            for t in range(x.shape[1]):
                state = gate[row, t] * state + x[row, t]
                size = abs(gate[row, t]) * size + abs(x[row, t])
                scale = abs(gate[row, t]) * scale + size
                states[row, t], scales[row, t] = state, scale
        return states, scales

    return scan


def sampled(x, axis):
    """Whole sequences from all over the batch, as rows of float64."""
    rows = np.moveaxis(to_numpy(x), axis, -1)
    count, wanted = rows[..., 0].size, max(1, SAMPLED_VALUES // rows.shape[-1])
    picks = np.linspace(0, count - 1, min(count, wanted)).astype(int)
    return rows[np.unravel_index(picks, rows.shape[:-1])].astype(np.float64)


def assert_within(found, exact, bound):
    error = abs(found - exact)
    assert (error <= bound).all(), f"{np.nanmax(error / bound):.3g} of the bound"


def verifier(gate, x, axis, slack=1):
    exact, scale = exact_scan()(sampled(gate, axis), sampled(x, axis))
    return lambda result: assert_within(sampled(result, axis), exact, slack * 4 * EPS * scale)


def gradient_verifier(gate, x, cotangent, slack=1):
    """x's gradient is a scan in reverse, and the gate's is its product with the previous state."""
    gate, x, cotangent = (sampled(a, -1) for a in (gate, x, cotangent))
    before, before_scale = (np.pad(a[:, :-1], ((0, 0), (1, 0))) for a in exact_scan()(gate, x))
    flipped = (a[:, ::-1].copy() for a in (np.roll(gate, -1, 1), cotangent))
    of_x, scale = (a[:, ::-1] for a in exact_scan()(*flipped))

    def verify(gradients):
        found_gate, found_x = (sampled(a, -1) for a in gradients)
        assert_within(found_x, of_x, slack * 4 * EPS * scale)
        mixed = scale * abs(before) + abs(of_x) * before_scale + 4 * EPS * scale * before_scale
        assert_within(found_gate, of_x * before, slack * 4 * EPS * mixed)

    return verify


def torch_loop(gate, x, axis):
    import torch

    def call():
        state, states = 0, []
        for f, value in zip(gate.unbind(axis), x.unbind(axis), strict=True):
            state = f * state + value
            states.append(state)
        return torch.stack(states, axis)

    return call


def jax_scan(gate, x, axis):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def scan(gate, x):
        steps = jnp.moveaxis(gate, axis, 0), jnp.moveaxis(x, axis, 0)
        start = jnp.zeros_like(steps[1][0])
        _, states = jax.lax.scan(lambda s, pair: (pair[0] * s + pair[1],) * 2, start, steps)
        return jnp.moveaxis(states, 0, axis)

    return functools.partial(
        scan, *(jax.device_put(a.numpy(), jax.devices("cpu")[0]) for a in (gate, x))
    )


def accelerated_scans(use):
    """Both kernels of accelerated-scan as peers, where `use(scan)` gives the call to time."""

    def setup(module):
        return use(importlib.import_module(f"accelerated_scan.{module}").scan)

    return {
        "accelerated-scan (Triton)": functools.partial(setup, "scalar"),
        "accelerated-scan (CUDA)": functools.partial(setup, "warp"),
    }


def forward_contest(shape, axis, device, against, backend=None):
    gate, x = inputs(shape, device)
    arrays = (gate, x) if device == "cuda" else (gate.numpy(), x.numpy())

    def ours(backend):
        keywords = {"backend": backend} if backend else {}
        return lambda: xkern.linear_scan(*arrays, axis=axis, **keywords)

    floor = {"gate * x": lambda: lambda: arrays[0] * arrays[1]}
    verify, moved = verifier(gate, x, axis), 3 * x.nbytes
    if against == "floor":
        return Contest(ours(backend), verify, floor, bytes_moved=moved)
    peers = {
        "loops": {
            "torch loop": functools.partial(torch_loop, gate, x, axis),
            "jax.lax.scan": functools.partial(jax_scan, gate, x, axis),
        },
        "kernels": accelerated_scans(lambda scan: lambda: scan(gate, x)),
        "cupy-rawkernel": {"cupy-rawkernel": lambda: ours("cupy-rawkernel")},
    }[against]
    return Contest(ours(backend), verify, peers, verifier(gate, x, axis, slack=10), floor, moved)


def training_contest(shape, device="cuda"):
    import torch

    gate, x, cotangent = tensors = inputs(shape, device, 3)
    leaves = gate.requires_grad_(), x.requires_grad_()

    def use(scan):
        return lambda: torch.autograd.grad(scan(*leaves), leaves, cotangent)

    def loop():
        call = scan_peers.numba_gradients(*(to_numpy(a).reshape(-1, shape[-1]) for a in tensors))
        return lambda: [a.reshape(shape) for a in call()]

    return Contest(
        use(functools.partial(xkern.linear_scan, axis=-1)),
        gradient_verifier(*tensors),
        accelerated_scans(use) if device == "cuda" else {"Numba loop": loop},
        gradient_verifier(*tensors, slack=10),
        bytes_moved=8 * x.nbytes,
    )


def row(name, shape, axis, target, against, backend=None):
    device = "cuda" if name.startswith("G") else "cpu"
    case = f"linear_scan {shape}, axis {axis}" + (f", on {backend}" if backend else "")
    build = functools.partial(forward_contest, shape, axis, device, against, backend)
    return Row(name, case, device, target, build, SLOW)


SLOW = ("accelerated-scan (CUDA)",)
WIDE = (8, 1536, 4096)
ROWS = [
    row("C8", (8, 2048, 512), 1, 6, "loops"),
    row("G12", WIDE, 2, 1, "kernels"),
    *(row(f"G12-axis{axis}", WIDE, axis, 1 / 1.25, "floor") for axis in range(3)),
    Row(
        "G12-backward",
        f"linear_scan {WIDE}, axis 2, forward and backward",
        "cuda",
        1,
        functools.partial(training_contest, WIDE),
        SLOW,
    ),
    row("G12-numba-cuda", WIDE, 2, 0.5, "cupy-rawkernel", backend="numba-cuda"),
    row("G13", (1, 16, 2**20), 2, 4, "kernels"),
]


def beside_verifier(gate, x, axis, semiring, slack):
    """For tensors. Outside the real semiring, each step may add a few roundings of its state."""
    import torch

    rows = sampled(gate.double().expand(x.shape), axis), sampled(x.double(), axis)
    if semiring == "real":
        exact, scale = exact_scan()(*rows)
    else:
        exact, scale = scan_peers.exact_log_scan()(*rows, semiring == "log")
    stored = torch.finfo(x.dtype)
    bound = slack * 4 * min(stored.eps, EPS) * scale
    bound += stored.eps / 2 * (abs(exact) + bound + stored.tiny)
    return lambda result: assert_within(sampled(result, axis), exact, bound)


def triton_scan(gate, x, axis):
    """accelerated-scan on matrices, with the copies that its one layout and type need."""
    from accelerated_scan.scalar import scan

    def call():
        # Its second axis is that of a launch's grid, which ends at 65,535.
        arrays = (a.expand(x.shape).movedim(axis, 1)[:, None].contiguous() for a in (gate, x))
        return scan(*(a.float() for a in arrays))[:, 0].movedim(1, axis).to(x.dtype)

    return call


def jax_associative_scan(gate, x, axis):
    import jax

    def combine(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    @jax.jit
    def scan(gate, x):
        pairs = jax.numpy.broadcast_to(gate, x.shape), x
        return jax.lax.associative_scan(combine, pairs, axis=axis)[1]

    with jax.enable_x64():
        arrays = [jax.dlpack.from_dlpack(a) for a in (gate, x)]

    def call():
        with jax.enable_x64():
            return scan(*arrays)

    return call


def cupy_filter(gate, x, axis):
    import cupy
    from cupyx.scipy.signal import lfilter

    x = cupy.from_dlpack(x)
    return functools.partial(lfilter, cupy.ones(1), cupy.array([1, -gate]), x, axis)


def beside_contest(shape, axis, device, semiring="real", dtype="float32", gate=None):
    """`gate` is a number, or "channel" for one gate for each; by default each step has its own."""
    import torch
    from scipy.signal import lfilter

    gates, x = (a.to(getattr(torch, dtype)) for a in inputs(shape, device))
    if gate == "channel":
        gates = gates.narrow(axis, 0, 1).tanh()
    elif gate is not None:
        gates = x.new_full((), gate)
    f, values = (gates, x) if device == "cuda" else (gates.numpy(), x.numpy())
    f = gate if isinstance(gate, float) else f
    peers = {}
    if device == "cpu":
        peers["Numba loop"] = functools.partial(scan_peers.numba_scan, f, values, axis, semiring)
    elif dtype == "float64" and semiring == "real":
        peers["jax.lax.associative_scan"] = functools.partial(jax_associative_scan, gates, x, axis)
        if isinstance(gate, float):
            peers["cupyx.scipy.signal.lfilter"] = functools.partial(cupy_filter, gate, x, axis)
    elif semiring == "real":
        peers["accelerated-scan (Triton)"] = functools.partial(triton_scan, gates, x, axis)
    if device == "cpu" and semiring == "real" and isinstance(gate, float):
        peers["scipy.signal.lfilter"] = lambda: lambda: lfilter([1], [1, -gate], values, axis)
    if semiring == "log":
        peers["torch.logcumsumexp"] = lambda: lambda: x.logcumsumexp(axis)
    if semiring == "max-plus":
        peers["torch.cummax"] = lambda: lambda: x.cummax(axis).values
    return Contest(
        lambda: xkern.linear_scan(f, values, axis=axis, semiring=semiring),
        beside_verifier(gates, x, axis, semiring, 1),
        peers,
        beside_verifier(gates, x, axis, semiring, 10),
        {"gate * x": lambda: lambda: f * values},
        bytes_moved=2 * x.nbytes + gates.nbytes,
    )


def transposed_contest(shape, axis, dtype):
    """Inputs in Fortran order. The peers return C order, as xkern does; the floor does not."""
    gate, x = (a.numpy().astype(dtype).T for a in inputs(shape[::-1], "cpu"))
    loop = functools.partial(functools.partial, scan_peers.numba_transposed, gate, x, axis)
    return Contest(
        lambda: xkern.linear_scan(gate, x, axis=axis),
        verifier(gate, x, axis),
        {"Numba loop along time": loop(True, "C"), "Numba loop across time": loop(False, "C")},
        verifier(gate, x, axis, slack=10),
        {"Numba loop into Fortran order": loop(axis == 0, "F")},
        bytes_moved=3 * x.nbytes,
    )


def one_thread_contest(shape, axis, dtype):
    gate, x = (a.numpy().astype(dtype) for a in inputs(shape, "cpu"))
    return Contest(
        lambda: xkern.linear_scan(gate, x, axis=axis, threads=1),
        verifier(gate, x, axis),
        {"Numba loop": functools.partial(scan_peers.numba_scan, gate, x, axis, "real")},
        verifier(gate, x, axis, slack=10),
        bytes_moved=3 * x.nbytes,
    )


def small_contest(shape, axis):
    """Many calls in a row, as one is too brief to time."""
    gate, x = (a.numpy() for a in inputs(shape, "cpu"))

    def repeated(call):
        def calls():
            for _ in range(SMALL_CALLS):
                states = call()
            return states

        return calls

    return Contest(
        repeated(lambda: xkern.linear_scan(gate, x, axis=axis)),
        verifier(gate, x, axis),
        {"Numba loop": lambda: repeated(scan_peers.numba_scan(gate, x, axis, "real"))},
        verifier(gate, x, axis, slack=10),
    )


def rrnn_contest(shape, device):
    import torch

    u = inputs(shape, device, 1)[0] / 2
    given, order = u if device == "cuda" else u.numpy(), shape[-1] // 2
    wide = to_numpy(u[:, :: shape[1] // 64]).astype(np.float64)
    exact, size = map(scan_peers.rrnn_loop(), (wide, abs(wide)))
    # Each level rounds as a scan does, and its rounding reaches the levels above.
    scale = np.empty_like(size)
    for j in range(order):
        drive = size[..., j].copy()
        drive[1:] += scale[:-1, :, j - 1] * abs(wide[1:, :, j]) if j else 0
        scale[..., j] = exact_scan()(abs(wide[..., order + j]).T, drive.T)[0].T

    def verify(states, slack=1):
        assert_within(to_numpy(states[:, :: shape[1] // 64]), exact, slack * 4 * EPS * scale)

    def by_levels():
        levels, x = [], u[..., 0]
        for j in range(order):
            if j:
                x = u[..., j] * torch.nn.functional.pad(levels[-1][:-1], (0, 0, 1, 0))
            levels.append(triton_scan(u[..., order + j], x, 0)())
        return torch.stack(levels, -1)

    peers = {"Numba loop": lambda: functools.partial(scan_peers.rrnn_loop(), given)}
    if device == "cuda":
        peers = {"accelerated-scan (Triton), level by level": lambda: by_levels}
    loosely, moved = functools.partial(verify, slack=10), u.nbytes * 3 // 2
    return Contest(lambda: xkern.rrnn(given, axis=0)[0], verify, peers, loosely, bytes_moved=moved)


def BESIDE(device):
    many = 16 if device == "cuda" else 1
    wide, long = (2000 * many, 2000), (1, 4_000_000 * many)
    cases = {
        "one-sequence": (long, 1, {}),
        "filter": (long, 1, {"dtype": "float64", "gate": 0.9}),
        "few-columns": ((1_000_001 * many, 3), 0, {}),
        "last-axis": ((1001 * many, 4099), 1, {}),
        "short": ((200_000 * many, 20), 1, {}),
        "float64": (wide, 1, {"dtype": "float64"}),
        "float16": (wide, 0, {"dtype": "float16"}),
        "shared-gate": (wide, 0, {"gate": "channel"}),
        "log": ((4 * many, 250_000), 1, {"semiring": "log", "dtype": "float64", "gate": 0.0}),
        "max-plus": (wide, 1, {"semiring": "max-plus", "gate": 0.0}),
    }
    builds = {
        name: (
            ", ".join(
                [f"linear_scan {shape}, axis {axis}", *(f"{k} {v}" for k, v in kind.items())]
            ),
            functools.partial(beside_contest, shape, axis, device, **kind),
        )
        for name, (shape, axis, kind) in cases.items()
    }
    packed, trained = (1000, 500 * many, 8), (2 * many, 512, 2000)
    builds["rrnn"] = f"rrnn {packed}, axis 0", functools.partial(rrnn_contest, packed, device)
    builds["training"] = (
        f"linear_scan {trained}, axis 2, forward and backward",
        functools.partial(training_contest, trained, device),
    )
    if device == "cpu":
        for name, (shape, axis, dtype) in {
            "transposed-first": (wide, 0, "float32"),
            "transposed-last": (wide, 1, "float32"),
            "transposed-skinny": ((17, 20_000), 1, "float64"),
        }.items():
            builds[name] = (
                f"linear_scan {shape}, axis {axis}, Fortran order"
                + f", dtype {dtype}" * (dtype != "float32"),
                functools.partial(transposed_contest, shape, axis, dtype),
            )
        for name, shape in ("small", (64, 128)), ("tiny", (8, 128)), ("three-steps", (20_000, 3)):
            builds[name] = (
                f"linear_scan {shape}, axis 1, {SMALL_CALLS} calls",
                functools.partial(small_contest, shape, 1),
            )
        builds["two-steps"] = (
            f"linear_scan (1000, 2), axis 1, {SMALL_CALLS} calls",
            functools.partial(small_contest, (1000, 2), 1),
        )
        builds["least"] = (
            f"linear_scan (8, 8), axis 1, {SMALL_CALLS} calls",
            functools.partial(small_contest, (8, 8), 1),
        )
        builds["one-thread"] = (
            "linear_scan (1, 1000000), axis 1, dtype float64, threads 1",
            functools.partial(one_thread_contest, (1, 1_000_000), 1, "float64"),
        )
    return [
        Row(f"scan-{name}", case, device, 0.9, build, SLOW)
        for name, (case, build) in builds.items()
    ]
