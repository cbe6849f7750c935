#!/usr/bin/env bash
# Installs what the tests need. System packages come from apt, and the rest goes under .toolchain/:
#
#   cuda/      nvcc, ptxas, cuobjdump, the CUDA 13 runtime, NVTX, Thrust and CUB
#   cuda12/    the CUDA 12 runtime (include/ and lib/)
#   cutlass/   CUTLASS's headers (include/)
#   python/    a virtual environment with Triton, ruff, mypy, and what the Python package needs
#
# Whatever is there already is left alone, so a second run needs no network.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Driver 580 takes no PTX newer than that of CUDA 13.0. The two disassemblers have no 13.0 wheels.
cuda=(
    nvidia-cuda-nvcc==13.0.88
    nvidia-cuda-crt==13.0.88
    nvidia-nvvm==13.0.88
    nvidia-cuda-runtime==13.0.96
    nvidia-cuda-cccl==13.0.85
    nvidia-nvtx==13.0.85
    nvidia-cuda-cuobjdump==13.5.76
    nvidia-cuda-nvdisasm==13.5.76
)
cuda12=(nvidia-cuda-runtime-cu12==12.8.90)
cutlass=(nvidia-cutlass==4.2.0.0)
python=(triton==3.6.0 cloudpickle==3.1.3 pandas==3.1.2 ruff==0.17.8 mypy==2.5.0)

have() { command -v "$1" >/dev/null; }
builds() { printf '#include <errno.h>\nint main(void) { return errno; }' | "$@" -x c - -o /dev/null 2>/dev/null; }
fail() { echo "error: $*" >&2; exit 2; }

system_packages() {
    local missing=() as_root=()
    { have cc && have g++; } || missing+=(build-essential)
    have clang++-19 || have clang++ || missing+=(clang-19)
    builds "$(command -v clang-19 || echo clang)" --target=wasm32-wasi ||
        missing+=(clang-19 lld-19 wasi-libc libclang-rt-19-dev-wasm32)
    builds cc -m32 || missing+=(gcc-multilib)
    have chromium || have chromium-browser || have google-chrome || missing+=(chromium)
    { have mpirun && have mpicc; } || missing+=(openmpi-bin libopenmpi-dev)
    python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3 python3-venv ca-certificates)
    ((${#missing[@]})) || return 0

    have apt-get || fail "install your system's equivalents of: ${missing[*]}"
    if ((EUID != 0)); then
        { have sudo && { sudo -n true 2>/dev/null || sudo -v; }; } ||
            fail "ask an administrator to run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    "${as_root[@]}" apt-get update
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install --yes --no-install-recommends "${missing[@]}"
}

pip_install() {
    .toolchain/python/bin/python -m pip install --quiet --disable-pip-version-check "$@"
}

python_tools() {
    local stamp=.toolchain/python/pins
    [[ -x .toolchain/python/bin/python && -f $stamp && $(<$stamp) == "${python[*]}" ]] && return
    echo "Installing ${python[*]}" >&2
    python3 -m venv --clear .toolchain/python
    pip_install "${python[@]}"
    echo "${python[*]}" >$stamp
}

# wheels NAME FOLDER PIN...: unpacks the wheels, and links .toolchain/NAME to FOLDER inside them.
# The link moves last, so an interrupted run never leaves half a tool in use.
wheels() {
    local name=$1 folder=$2
    shift 2
    local store
    store=wheels/$name-$(echo "$*" | cksum | cut -d' ' -f1)
    [[ -d .toolchain/$name && $(readlink ".toolchain/$name") == "$store/$folder" ]] && return
    echo "Installing $*" >&2
    rm -rf ".toolchain/$store"
    pip_install --no-deps --no-compile --target ".toolchain/$store" "$@"
    # The wheels lack the unversioned name that the linker looks for.
    for runtime in ".toolchain/$store/$folder"/lib/libcudart.so.*; do
        [[ -f $runtime ]] && ln -sf "${runtime##*/}" "${runtime%.*}"
    done
    ln -sfn "$store/$folder" ".toolchain/$name.new"
    mv -T ".toolchain/$name.new" ".toolchain/$name"
    # The tests' cache of compiled programs doesn't know which compiler filled it.
    [[ $name != cuda ]] || rm -rf target/test-programs
}

have cargo || fail "cargo is not on PATH. Install Rust with rustup: https://rustup.rs"
system_packages
mkdir -p .toolchain
exec 9>.toolchain/lock
flock 9
python_tools
wheels cuda nvidia/cu13 "${cuda[@]}"
wheels cuda12 nvidia/cuda_runtime "${cuda12[@]}"
wheels cutlass cutlass_library/source "${cutlass[@]}"
