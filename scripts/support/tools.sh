# shellcheck shell=bash
# Installs what the checks need. Source this file; it only defines functions.

fail() {
    echo "error: $*" >&2
    exit 1
}

# Installs those of the given Debian packages that are missing.
apt_install() {
    local package missing=() as_root=()
    command -v dpkg-query >/dev/null || fail "this check needs Debian or Ubuntu, with these packages: $*"
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        command -v sudo >/dev/null || fail "sudo is missing; as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Puts our oldest supported Rust, with the standard library for both Arm targets, first on PATH.
use_cross_toolchain() {
    local version=1.94.0 target packages complete=yes
    local prefix="${ANEKIT_DEV_CACHE:-$HOME/.cache/anekit-dev}/rust-$version"
    packages=("rust=$version")
    [[ -x $prefix/bin/cargo ]] || complete=no
    for target in x86_64-unknown-linux-gnu aarch64-apple-darwin aarch64-unknown-linux-gnu; do
        packages+=("rust-std-$target=$version")
        [[ -d $prefix/lib/rustlib/$target/lib ]] || complete=no
    done
    if [[ $complete == no ]]; then
        command -v micromamba >/dev/null ||
            fail "Rust $version with the Arm targets is not in $prefix, and micromamba, which fetches it," \
                "is not on PATH; install micromamba and run this again"
        micromamba create --yes --quiet --no-deps --prefix "$prefix" -c conda-forge "${packages[@]}"
    fi
    export PATH="$prefix/bin:$PATH"
}

# Enters the workspace, and gives the named check a build folder of its own: each uses other flags, which
# would make the others rebuild. A relative CARGO_TARGET_DIR is taken from the caller's folder, like cargo's.
start_check() {
    local root
    [[ $(uname -sm) == "Linux x86_64" ]] || fail "$1 runs on x86_64 Linux, and this is $(uname -sm)"
    root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
    CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}/$1")
    mkdir -p "$CARGO_TARGET_DIR"
    cd "$root" || exit
    export CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=false
    # These would override the flags that each check sets for its target.
    unset RUSTFLAGS CARGO_ENCODED_RUSTFLAGS
}
