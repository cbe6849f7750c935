#!/usr/bin/env bash
# Installs what the tests need (see toolchain.sh), then runs them. Arguments go to `cargo test`.
# With --all first, it also runs the tests named slow_*, and every case of those that otherwise take a sample.
# The tests marked "needs a GPU" run only where there is one.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/toolchain.sh

if [[ ${1-} == --all ]]; then
    shift
    export WARPGUARD_ALL=1
fi
harness=()
[[ " $* " == *" -- "* ]] || harness=(--)
[[ ${WARPGUARD_ALL-} ]] || harness+=(--skip slow_)
if nvidia-smi --list-gpus 2>/dev/null | grep '^GPU' >/dev/null; then
    harness+=(--include-ignored)
    # PyTorch is gigabytes, and only GPU tests use it.
    if ! python3 -c 'import cloudpickle, pandas, skimage, timm, torch, torchvision, triton' 2>/dev/null; then
        PATH=$PWD/.toolchain/python/bin:$PATH
        python3 -m pip install --quiet --disable-pip-version-check \
            torch==2.11.0 torchvision==0.26.0 timm==1.0.32 scikit-image==0.26.0
    fi
    # One test runs kernels that these libraries compile.
    if ! python3 -c 'import cupy, jax, numba_cuda' 2>/dev/null; then
        python3 -m pip install --quiet --disable-pip-version-check \
            cupy-cuda13x==14.2.0 'jax[cuda13]==0.11.2' 'numba-cuda[cu13]==0.30.4'
    fi
else
    echo "No GPU found: leaving out the tests that need one." >&2
fi
exec cargo test --workspace --locked "$@" "${harness[@]}"
