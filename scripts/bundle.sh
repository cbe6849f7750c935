#!/usr/bin/env bash
# Packs the GPU tests and the benchmarks for a machine that has a GPU and nvcc, but no Rust.
# Usage: scripts/bundle.sh [ARCHIVE]. Unpack it there, and start warpguard-bundle/run.
set -euo pipefail
archive=$(realpath -m "${1:-$(dirname "${BASH_SOURCE[0]}")/../target/warpguard-bundle.tar.gz}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=$work/warpguard-bundle
mkdir -p "$bundle"/{bin,gpu-tests,benchmarks,target}

cargo test --release --workspace --locked --no-run --tests --benches --message-format json-render-diagnostics >"$work/built"
while read -r line; do
    program=$(sed -E 's/.*"executable":"([^"]*)".*/\1/' <<<"$line")
    name=$(basename "$program")
    if [[ $line == *'"kind":["bench"]'* ]]; then
        strip -o "$bundle/benchmarks/${name%-*}" "$program"
    elif [[ $name == warpguard ]]; then
        strip -o "$bundle/bin/warpguard" "$program"
    elif "$program" --list --ignored | grep ': test$' >/dev/null; then
        strip -o "$bundle/gpu-tests/${name%-*}" "$program"
    fi
done < <(grep '"executable":"' "$work/built")

# The tests read their sources and data. Programs that are compiled already needn't be again.
cp -r --parents examples tests crates/*/tests crates/*/*/tests crates/*/benches crates/*/*/benches crates/suites/ctest/{c,src/ir} \
    crates/python/warpguard docs/guide "$bundle"
[[ ! -d target/test-programs ]] || cp -r target/test-programs "$bundle/target"
cp scripts/bundle-run.sh "$bundle/run"
tar -C "$work" -caf "$archive" warpguard-bundle
echo "$archive"
