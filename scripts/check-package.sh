#!/usr/bin/env bash
# Checks that the committed tree can be used from outside: as packaged crates, as a git
# dependency, and with `cargo install --git`.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# One target folder, so that the dependencies are compiled once.
export CARGO_TARGET_DIR=$scratch/target
export CARGO_PROFILE_DEV_DEBUG=false

git clone --quiet "$checkout" "$scratch/clone"
git -C "$scratch/clone" checkout --quiet -B checked
cd "$scratch/clone"
cargo package --quiet --locked --workspace --exclude memshard-tests --exclude memshard-benches

mkdir "$scratch/crates"
for name in memshard memshard-ring memshard-stub memshard-cli; do
    mkdir "$scratch/crates/$name"
    tar -xzf "$CARGO_TARGET_DIR/package/$name"-[0-9]*.crate -C "$scratch/crates/$name" --strip-components 1
    for file in README.md LICENSE-MIT LICENSE-APACHE; do
        test -s "$scratch/crates/$name/$file" || { echo "$name is packaged without $file" >&2; exit 1; }
    done
done

run_quick_start() { # project name; the rest of its dependencies on standard input
    mkdir -p "$scratch/$1/src"
    cp "$scratch/clone/client/examples/quick_start.rs" "$scratch/$1/src/main.rs"
    {
        printf '[package]\nname = "%s"\nedition = "2024"\n\n[dependencies]\n' "$1"
        echo 'tokio = { version = "1", features = ["macros", "rt"] }'
        cat
    } >"$scratch/$1/Cargo.toml"
    (cd "$scratch/$1" && cargo run --quiet)
}

run_quick_start from-packages <<END
memshard = "0"
memshard-stub = "0"

[patch.crates-io]
memshard = { path = "../crates/memshard" }
memshard-ring = { path = "../crates/memshard-ring" }
memshard-stub = { path = "../crates/memshard-stub" }
END

url=file://$scratch/clone
run_quick_start from-git <<END
memshard = { git = "$url" }
memshard-stub = { git = "$url" }
END

cd "$scratch"
cargo install --quiet --debug --locked --git "$url" --root "$scratch/installed" memshard-cli
"$scratch/installed/bin/memshard" hit-rate --keys 2000
echo "The packages, the git dependency and the installed tool all work."
