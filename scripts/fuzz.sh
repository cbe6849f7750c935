#!/usr/bin/env bash
# Fuzzes one reader with libFuzzer, on stable Rust. Usage: scripts/fuzz.sh TARGET [SECONDS]
# The targets are ptx, fatbin, recording, checkpoint and cases. Run scripts/toolchain.sh first.
# The corpus grows in target/fuzz/TARGET. An input that fails is saved beside that folder: mend its
# cause, and add it to crates/support/fuzz/found/TARGET, which the tests replay.
set -euo pipefail

# Cargo calls this script in place of rustc for our own crates, which so get coverage.
if [[ ${1:-} == *rustc ]]; then
    [[ " $* " == *" --crate-name warpguard_"* ]] || exec "$@"
    coverage=(level=4 inline-8bit-counters pc-table trace-compares)
    exec "$@" -Cpasses=sancov-module "${coverage[@]/#/-Cllvm-args=-sanitizer-coverage-}"
fi

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export WARPGUARD_FUZZ=${1:?usage: scripts/fuzz.sh TARGET [SECONDS]}
export WARPGUARD_CORPUS=$PWD/target/fuzz/$WARPGUARD_FUZZ
RUSTC_WORKSPACE_WRAPPER=$PWD/scripts/fuzz.sh cargo build --locked -p warpguard-fuzz --example fuzz --features libfuzzer
mkdir -p "$WARPGUARD_CORPUS"
exec target/debug/examples/fuzz "$WARPGUARD_CORPUS" -artifact_prefix="$WARPGUARD_CORPUS-" \
    -max_total_time="${2:-600}" -max_len=16384 -timeout=20 -rss_limit_mb=4096 -print_final_stats=1
