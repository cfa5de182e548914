#!/bin/sh
# Usage: xgrammar.sh DIR
# Makes sure that DIR holds XGrammar's headers, static library and licences. It is built from its makers' source release,
# since their wheels hold no library that a C++ program can link.
set -eu

target=$1 requirements=$(realpath "$(dirname "$0")")/xgrammar-requirements.txt
[ ! -e "$target/lib/libxgrammar.a" ] || exit 0
echo "Building XGrammar into $target, which takes a few minutes, once"
mkdir -p "$(dirname "$target")"
work=$(mktemp -d "$(realpath "$target").XXXXXX")
trap 'rm -rf "$work"' EXIT

python3 -m venv "$work/venv"
"$work/venv/bin/python" -m pip download --quiet --no-deps --no-binary xgrammar --require-hashes \
    --requirement "$requirements" --dest "$work"
(
    cd "$work"
    tar -xf xgrammar-*.tar.gz --strip-components 1 --no-same-owner
    # shellcheck disable=SC2086 # CXX may be several words
    find cpp -name '*.cc' ! -path 'cpp/tvm_ffi/*' -print0 | xargs -0 -n 1 -P "$(nproc)" \
        ${CXX:-c++} -std=c++17 -O2 -fPIC -fvisibility=hidden -w -DXGRAMMAR_ENABLE_CPPTRACE=0 \
        -DXGRAMMAR_ENABLE_INTERNAL_CHECK=0 -Iinclude -I3rdparty/picojson -I3rdparty/dlpack/include -c
    mkdir -p built/lib
    ar rcs built/lib/libxgrammar.a ./*.o
    cp -r include 3rdparty/dlpack/include built
    {
        cat NOTICE LICENSE
        printf '\nXGrammar includes picojson:\n\n'
        sed '/\*\//q' 3rdparty/picojson/picojson.h
    } >built/LICENSE
)
# Another build may have got there first.
mv -T "$work/built" "$target" || [ -e "$target/lib/libxgrammar.a" ]
