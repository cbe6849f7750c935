#!/usr/bin/env bash
# The `run` of a bundle (see bundle.sh). With no arguments it runs all tests and benchmarks.
# It needs nvcc on PATH, and a python3 with the packages that scripts/test.sh installs where there is a GPU.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")" || exit 2
export WARPGUARD_ALL=1 WARPGUARD_ROOT=$PWD WARPGUARD_BIN=$PWD/bin/warpguard

usage() {
    echo "usage: $0 [tests [FILTER...] | benchmarks [NAME [PART...]]]" >&2
    echo "benchmarks:" $(ls benchmarks) >&2
    exit 2
}

tests=(gpu-tests/*) benchmarks=(benchmarks/*)
case ${1:-all} in
    all) ;;
    tests) benchmarks=() ;;
    benchmarks)
        tests=()
        (($# == 1)) || benchmarks=("benchmarks/$2")
        [[ -f ${benchmarks[0]} ]] || usage
        ;;
    *) usage ;;
esac
bin/warpguard doctor --device cuda || exit

status=0
timed() {
    local started=$SECONDS
    "$@" || status=1
    echo "$1 took $((SECONDS - started)) s"
}
for program in "${tests[@]}"; do timed "$program" --ignored "${@:2}"; done
for program in "${benchmarks[@]}"; do timed "$program" "${@:3}"; done
exit $status
