"""The adapter for JAX. Every call goes through a JAX primitive, as XLA owns memory and streams."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from xkern._contract import Array, Device
from xkern._interop.library import Library

if TYPE_CHECKING:
    from xkern._call import Call, Shape
    from xkern._options import Options


class Jax(Library):
    name = "jax"
    title = "JAX"
    mutable = False

    @property
    def xp(self) -> Any:
        return jnp

    def kind(self, x: Array) -> Hashable:
        return x.dtype, self.is_number(x), x.sharding if self.concrete(x) and x.committed else None

    def is_number(self, x: Array) -> bool:
        return x.ndim == 0 and bool(jax.typeof(x).weak_type)

    def device(self, x: Array) -> Device:
        """For a traced array, which has no device yet, the default one."""
        return device_of(_devices(x)[0] if self.concrete(x) else _default_device())

    def place(self, x: Array) -> str | None:
        # JAX itself moves an array that was never committed to a device.
        if not self.concrete(x) or not x.committed:
            return None
        return ", ".join(map(str, _devices(x)))

    def default_float(self) -> str:
        return canonical("float64")

    def native_dtype(self, name: str) -> Any:
        return jnp.dtype(canonical(name))

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        return self.full(shape, 0, dtype, like)

    def full(self, shape: Shape, value: float, dtype: str, like: Array) -> Array:
        return jnp.full(shape, value, self.native_dtype(dtype), device=self._home(like))

    def from_host(self, value: np.ndarray, like: Array) -> Array:
        return jnp.array(value, self.native_dtype(value.dtype.name), device=self._home(like))

    def to_device(self, x: Array, like: Array) -> Array:
        return jax.device_put(x, _devices(like)[0]) if self.concrete(like) else x

    def detach(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def concrete(self, x: Array) -> bool:
        return not isinstance(x, jax.core.Tracer)

    def vjp(self, function: Callable[..., Any], *primals: Array) -> tuple[Any, Callable[..., Any]]:
        return jax.vjp(function, *primals)

    def intercepts(self, arrays: Sequence[Array | None]) -> bool:
        return True

    def run_intercepted(
        self, call: Call, operands: Sequence[Array | None], options: Options
    ) -> Sequence[Array]:
        from xkern._interop.jax_primitives import bind

        return bind(call, operands, options)

    def _home(self, like: Array) -> Any:
        """The one device that `like` is committed to, if there is one."""
        return like.device if self.place(like) and len(like.devices()) == 1 else None


def canonical(dtype: str) -> str:
    """The type that JAX holds in place of `dtype`: a narrower one, unless x64 is enabled."""
    return str(jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)).name)


def device_of(device: Any) -> Device:
    if device.platform != "gpu":
        return Device(device.platform)
    kind = "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"
    return Device(kind, device.local_hardware_id)


def _devices(x: Array) -> list[Any]:
    return sorted(x.devices(), key=lambda device: device.id)


def _default_device() -> Any:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


LIBRARY = Jax()
