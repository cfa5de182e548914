#!/bin/sh
# Usage: setup.sh [build] [xgrammar] [test] [lint] [deb] [fuzz] [qemu]
# Installs the Debian or Ubuntu packages that these jobs need. It looks for what a package provides, not for the package,
# so a library or compiler from elsewhere counts.
set -eu

missing=

# need PACKAGE COMMAND...: the package is missing if the command fails.
need() {
    package=$1
    shift
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}

library() {
    need "$1" pkg-config --exists "$2"
}

# For a library without a pkg-config file.
header() {
    need "$1" cpp -include "$2" /dev/null
}

for job; do
    case $job in
    build)
        need build-essential command -v c++
        need pkg-config command -v pkg-config
        need protobuf-c-compiler command -v protoc-c
        need ca-certificates test -e /etc/ssl/certs/ca-certificates.crt -o -d /etc/pki/tls -o -e /etc/ssl/ca-bundle.pem
        library libjansson-dev jansson
        library libpcre2-dev libpcre2-8
        library libutf8proc-dev libutf8proc
        library libedit-dev libedit
        library libcurl4-openssl-dev libcurl
        library libmicrohttpd-dev libmicrohttpd
        library libxxhash-dev libxxhash
        library libssl-dev libcrypto
        library libinih-dev inih
        library liburing-dev liburing
        library libprotobuf-c-dev libprotobuf-c
        library libsystemd-dev libsystemd
        library libmd4c-dev md4c
        header libcsv-dev csv.h
        ;;
    test)
        library libcmocka-dev cmocka
        need spin command -v spin
        need python3-venv python3 -c 'import ensurepip'
        ;;
    lint)
        need clang-format-14 command -v "${CLANG_FORMAT:-clang-format-14}"
        need clang-tidy-14 command -v "${CLANG_TIDY:-clang-tidy-14}"
        [ -n "${CLANG_TIDY:-}" ] || need libomp-14-dev ls /usr/lib/llvm-14/lib/clang/*/include/omp.h
        need shellcheck command -v shellcheck
        need python3-venv python3 -c 'import ensurepip'
        ;;
    xgrammar)
        need python3-venv python3 -c 'import ensurepip'
        ;;
    deb)
        need dpkg-dev command -v dpkg-shlibdeps
        ;;
    fuzz)
        [ -n "${FUZZ_CC:-}" ] || need clang-14 command -v clang-14
        [ -n "${FUZZ_CC:-}" ] || need libclang-rt-14-dev ls /usr/lib/llvm-14/lib/clang/*/lib/linux/libclang_rt.fuzzer-*
        ;;
    qemu)
        need qemu-system-x86 command -v qemu-system-x86_64
        need debootstrap env PATH="$PATH:/usr/sbin" debootstrap --version
        need debian-archive-keyring test -e /usr/share/keyrings/debian-archive-keyring.gpg
        need e2fsprogs env PATH="$PATH:/usr/sbin" mke2fs -V
        ;;
    *)
        echo "usage: $0 [build] [xgrammar] [test] [lint] [deb] [fuzz] [qemu]" >&2
        exit 2
        ;;
    esac
done
[ -n "$missing" ] || exit 0

sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
if ! command -v apt-get >/dev/null; then
    echo "Install your distribution's equivalents of these Debian packages, then try again:$missing" >&2
    exit 1
elif [ -n "$sudo" ] && ! command -v sudo >/dev/null; then
    echo "Packages are missing. As root, run: apt-get install$missing" >&2
    exit 1
fi

echo "Installing missing packages${sudo:+ with sudo}:$missing"
# One broken third-party source fails the update, yet leaves the distribution's own lists usable.
$sudo apt-get -qq update </dev/null || true
# shellcheck disable=SC2086 # one word for each package
$sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $missing </dev/null
