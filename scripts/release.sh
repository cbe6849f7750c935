#!/usr/bin/env bash
# Builds the release archive for this machine's processor, and prints its path.
# It runs on Linux with this machine's glibc or a later one.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

program=$(cargo build --release --locked -p warpguard --message-format json-render-diagnostics |
    sed -nE 's/.*"executable":"([^"]*)".*/\1/p')
name=$("$program" --version | tr ' ' -)-$(uname -m)-linux
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/$name

install -Ds "$program" "$root/bin/warpguard"
completion() { "$program" completions "$1" | install -Dm644 /dev/stdin "$root/share/$2"; }
completion bash bash-completion/completions/warpguard
completion zsh zsh/site-functions/_warpguard
completion fish fish/vendor_completions.d/warpguard.fish
cp -r README.md ARCHITECTURE.md CHANGELOG.md CONTRIBUTING.md LICENSE-* docs examples "$root"

# The licences of the libraries in the program, its shims and its checkpoint library.
cargo tree --locked -p warpguard -p warpguard-shim -p warpguard-fti -e normal --prefix none --format '{p} {l}' |
    grep -v '^warpguard\|^$' | sed 's/ (\*)$//' | sort -u |
    while read -r crate version licence; do
        echo "==== $crate $version: $licence"
        find "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$crate-${version#v}" -maxdepth 1 -type f \
            \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -exec cat {} + || true
    done >"$root/LICENSES-THIRD-PARTY"

mkdir -p target
tar -C "$work" --owner 0 --group 0 -czf "target/$name.tar.gz" "$name"
(cd target && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$PWD/target/$name.tar.gz"
