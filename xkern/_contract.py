"""The types that the core and a backend exchange. Backends import them from `xkern.plugin`."""

from __future__ import annotations

import importlib.util
import pkgutil
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

CONTRACT_VERSION = 1
"""Changes only if a backend written for the last version would break."""

Array: TypeAlias = Any

Role: TypeAlias = Literal["parallel", "reduced", "carried", "whole"]
"""What an axis is to a primitive: independent, summed over, passed along in order, or uncut."""

_V = TypeVar("_V")


class FrozenMap(Mapping[str, _V]):
    """A mapping that can be hashed."""

    __slots__ = ("_hash", "_items")

    def __init__(self, items: Mapping[str, _V] | None = None, /, **more: _V) -> None:
        self._items = {**(items or {}), **more}
        self._hash = hash(frozenset(self._items.items()))

    def __getitem__(self, key: str) -> _V:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        # The inherited method copies both, which shows in every lookup of a call.
        return self._items == other._items if type(other) is FrozenMap else super().__eq__(other)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenMap, (self._items,)

    def __repr__(self) -> str:
        return f"FrozenMap({self._items!r})"


class Device(NamedTuple):
    """Where an array lives: `kind` is "cpu", "cuda", or a library's own name such as "mps"."""

    kind: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


class Layout(NamedTuple):
    """One operand or result, with exactly the axes that its primitive gives it.

    `shape` is the full broadcast shape. `strides` count elements and may be negative; a stride
    is 0 where the operand is shared along an axis, and on every axis of length 1. `dtype` is a
    NumPy name, or "bfloat16". The first element's address is a multiple of `alignment`, which
    is a power of two from the item size up to 16. Bytes are in native order.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    alignment: int


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Everything about one call of a primitive except the values. No axis has length 0."""

    primitive: str
    """The primitive's name."""
    namespace: str
    """The arrays' library: "numpy", "torch", "cupy", "jax", "numba", "cuda-array-interface", …"""
    device: Device
    """Where the arrays live."""
    sizes: FrozenMap[int]
    """The length of each of the primitive's axes."""
    roles: FrozenMap[Role]
    """Each axis's role: "parallel", "reduced", "carried" (passed along in order) or "whole"."""
    operands: tuple[Layout | None, ...]
    """In the primitive's order; None where an optional operand is omitted."""
    operand_axes: tuple[tuple[str, ...], ...]
    """The names of each operand's axes."""
    results: tuple[Layout, ...]
    """Results overlap neither the operands nor themselves, and start uninitialised."""
    result_axes: tuple[tuple[str, ...], ...]
    """The names of each result's axes."""
    params: FrozenMap[Any]
    """The primitive's settings, which its page of the manual lists."""
    working: str
    """The floating type whose accuracy the arithmetic must reach at least."""
    max_memory: int | None = None
    """The most scratch that the plan may ask for or allocate, in bytes."""
    threads: int = 1
    """The most CPU threads that the plan may keep busy."""
    requested: bool = False
    """Whether the caller named this backend."""
    progress: bool = False
    """Whether the caller asked for a progress bar."""
    targets: tuple[Device, ...] = ()
    """The devices to compute on, if not the arrays' own. Only a scheduler gets such a spec."""
    may_wait: Callable[[int], None] | None = None
    """Only in an eager transport solve: its plan may wait for the device, and raise `Abandoned`."""
    hints: FrozenMap[Any] = field(default_factory=FrozenMap)
    """Ways to save work, which a plan may ignore. The primitive's page of the manual lists them."""
    _origin: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Plan:
    """A way to run one spec on raw memory.

    `run(addresses, scratch, stream)` gets the address of each operand's first element (0 if it
    is omitted) followed by each result's; the address of `scratch_bytes` uninitialised bytes,
    aligned to 256; and the CUDA stream's handle, which is 0 on the host. It is called many times
    and from many threads at once. On a GPU it only enqueues work on `stream`: it does not
    allocate, waits only if the spec has `may_wait`, and leaves the thread's current device as
    it found it. `xkern.explain` shows `description`.
    """

    run: Callable[[Sequence[int], int, int], object]
    scratch_bytes: int = 0
    description: str = ""


@dataclass(frozen=True)
class ArrayPlan:
    """A way to run one spec on the library's own arrays.

    `run(operands, results)` gets arrays with the primitive's axes, of length 1 where an operand
    is shared and another is not. It fills `results` and returns them; if `results` is None,
    because the library's arrays cannot be written, it returns new arrays. It allocates at most
    `scratch_bytes` itself. `xkern.explain` shows `description`.
    """

    run: Callable[[Sequence[Array | None], Sequence[Array] | None], Sequence[Array]]
    scratch_bytes: int = 0
    description: str = ""


@dataclass(frozen=True)
class Decline:
    """A backend's refusal of a spec. `min_memory` is the least budget that it would accept."""

    reason: str
    min_memory: int | None = None


class Abandoned(Exception):
    """A plan's `run` gives up a call whose spec has `may_wait`, and it is made again without."""


Planner: TypeAlias = Callable[[Spec], Plan | ArrayPlan | Decline]


class BlockCall(Protocol):
    """A call on lazy arrays, which a graph builder cuts into blocks. It can be pickled.

    Axes carry labels, as in `einsum`. An operand's axis of length 1 broadcasts. A result that
    lacks the carried label is that of the last block to run along it.
    """

    @property
    def primitive(self) -> str:
        """The primitive's name."""

    @property
    def operands(self) -> tuple[tuple[Hashable, ...] | None, ...]:
        """The labels of each operand's axes; None where it is omitted."""

    @property
    def results(self) -> tuple[tuple[Hashable, ...], ...]:
        """The labels of each result's axes."""

    @property
    def result_dtypes(self) -> tuple[str, ...]:
        """Each result's type, named as in `Layout`."""

    @property
    def sizes(self) -> Mapping[Hashable, int]:
        """Each label's length."""

    @property
    def roles(self) -> Mapping[Hashable, Role]:
        """Each label's role; "whole" for any that cannot be cut."""

    @property
    def reverse(self) -> bool:
        """Whether the carried label runs from its end."""

    @property
    def mirrored(self) -> tuple[Hashable, Hashable] | None:
        """Two labels, to be cut alike, whose lower blocks must be the transposed upper ones."""

    def compute(
        self,
        blocks: Sequence[Array | None],
        starts: Mapping[Hashable, int],
        sizes: Mapping[Hashable, int],
        state: Array | None,
    ) -> Sequence[Array]:
        """The partial results of one block. `state` comes from the block before it in time."""

    def state(self, partials: Sequence[Array]) -> Array:
        """What the next block along the carried label starts from."""

    def join(self, parts: Sequence[Sequence[Array]]) -> Sequence[Array]:
        """The partial results of neighbouring blocks along the reduced labels, as one."""

    def finish(self, partials: Sequence[Array], position: int) -> Array:
        """A block of the result at `position`."""


GraphBuilder: TypeAlias = Callable[[BlockCall, Sequence[Array | None]], Sequence[Array]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Backend:
    """What an entry point in the group `xkern.backends` loads. Loading it must be cheap."""

    name: str
    """What `backend=` selects it by."""
    contract: int
    """The `CONTRACT_VERSION` that the backend was written for, as a literal."""
    priority: int
    """Backends are asked in descending priority, and then by name."""
    devices: frozenset[str] | None
    """The kinds of device served; None for all."""
    planners: Mapping[str, Planner | str]
    """A planner for each primitive offered, or its "module:function" to import at first need."""
    namespaces: frozenset[str] | None = None
    """The libraries served; None for all."""
    first_for: frozenset[str] = frozenset()
    """Libraries for which this backend is asked before those that do not list them."""
    probe: Callable[[], str | None] | None = None
    """Returns why the backend cannot run on this machine, with the fix; None if it can."""
    fallback: bool = False
    """Whether choosing it unasked for GPU arrays deserves a warning, as it is much slower."""
    scheduler: Planner | str | None = None
    """A planner for any primitive whose spec has `targets`."""
    graph_builder: GraphBuilder | str | None = None
    """Turns a call on the lazy arrays of its `namespaces` into lazy results."""


@dataclass(frozen=True)
class TileKernel:
    """A primitive's arithmetic on one tile, for `tiled_plan`.

    `compute` maps operand tiles to a partial result, `merge` joins the partial results of two
    neighbouring ranges of the reduced axes, and `finish` turns one into the result tiles.
    `tile_bytes` bounds what `compute` allocates for a tile with the given axis lengths.
    """

    compute: Callable[[Sequence[Array | None]], Any]
    tile_bytes: Callable[[Mapping[str, int]], int]
    merge: Callable[[Any, Any], Any] | None = None
    finish: Callable[[Any], Sequence[Array]] = tuple


def planners_in(package: str) -> dict[str, str]:
    """Offer a primitive for each public module of `package`, through the module's `plan`."""
    found = importlib.util.find_spec(package)
    if found is None or found.submodule_search_locations is None:
        raise ModuleNotFoundError(f"{package!r} is not a package")
    names = [module.name for module in pkgutil.iter_modules(found.submodule_search_locations)]
    return {name: f"{package}.{name}:plan" for name in names if not name.startswith("_")}
