"""Computes 2x + 1 with kernels that a library compiles at run time. The argument names the library."""

import sys

import numpy as np


def with_numba(values: np.ndarray) -> np.ndarray:
    # numba-cuda 0.30 needs this name, which NumPy 2.5 has dropped.
    np.row_stack = np.vstack
    from numba import cuda

    def scale(data: np.ndarray) -> None:
        at = cuda.grid(1)
        if at < data.size:
            data[at] *= 2

    def shift(data: np.ndarray) -> None:
        at = cuda.grid(1)
        if at < data.size:
            data[at] += 1

    data = cuda.to_device(values)
    cuda.jit(scale)[8, 128](data)
    cuda.jit(lto=False)(shift)[8, 128](data)
    return data.copy_to_host()


def with_cupy(values: np.ndarray) -> np.ndarray:
    import cupy

    return (cupy.asarray(values) * 2 + 1).get()


def with_jax(values: np.ndarray) -> np.ndarray:
    import jax

    return np.asarray(jax.jit(lambda data: data * 2 + 1)(values))


inputs = np.arange(1000, dtype=np.float32)
compute = {"numba": with_numba, "cupy": with_cupy, "jax": with_jax}[sys.argv[1]]
assert (compute(inputs) == inputs * 2 + 1).all()
print("ok")
