#!/bin/sh
# Usage: build.sh STAGE OUT VERSION [CUBLASLT]
# Divides a tree from `make install PREFIX=/usr` among four Debian packages in OUT. `make deb` runs it.
set -eu
umask 022

here=$(realpath "$(dirname "$0")")
stage=$(realpath "$1") out=$(realpath "$2") version=$3 cublas=${4:-}
maintainer="${DEBFULLNAME:-latentd} <${DEBEMAIL:-root@localhost}>"
architecture=$(dpkg --print-architecture)
libdir=usr/lib/$(dpkg-architecture -q DEB_HOST_MULTIARCH)
completions=usr/share/bash-completion/completions

# dpkg-shlibdeps insists on the layout of a source package.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/debian"
echo 'Source: latentd' >"$work/debian/control"
cd "$work"

# take PACKAGE PATH...: starts a package with these paths of the stage.
take() {
    package=$1 root=debian/$1
    shift
    mkdir -p "$root/DEBIAN"
    for path; do
        mkdir -p "$root/$(dirname "$path")"
        mv "$stage/$path" "$root/$path"
    done
}

libraries_of() {
    strip --strip-unneeded "$@"
    # A CUDA toolkit does not say which package its libraries come from.
    dpkg-shlibdeps -O --ignore-missing-info --warnings=0 "$@" >depends
    sed -n 's/^shlibs:Depends=//p' depends
}

# seal SECTION DEPENDS SUMMARY [FIELD]
seal() {
    {
        printf 'Package: %s\nVersion: %s\nArchitecture: %s\nMaintainer: %s\n' \
            "$package" "$version" "$architecture" "$maintainer"
        printf 'Section: %s\nPriority: optional\nInstalled-Size: %s\nDepends: %s\n' "$1" "$(du -sk "$root" | cut -f 1)" "$2"
        [ $# = 3 ] || echo "$4"
        echo "Description: $3"
        echo ' latentd keeps a DeepSeek model and its KV cache on a GPU, and serves local'
        echo ' programs through shared memory.'
    } >"$root/DEBIAN/control"
    (cd "$root" && find usr -type f -exec md5sum {} + >DEBIAN/md5sums)
    dpkg-deb --root-owner-group --build "$root" "$out" >/dev/null
    echo "Built $out/${package}_${version}_$architecture.deb"
}

gzip -9n "$stage"/usr/share/man/*/*

take liblatent-client1 "$libdir/liblatent-client.so.1"
echo "liblatent-client 1 liblatent-client1 (>= $version)" >"$root/DEBIAN/shlibs"
echo 'activate-noawait ldconfig' >"$root/DEBIAN/triggers"
depends=$(libraries_of "$root/$libdir"/*)
seal libs "$depends" 'client library of the latentd model server'

take liblatent-client-dev usr/include "$libdir/liblatent-client.so" "$libdir/latent" "$libdir/pkgconfig"
seal libdevel "liblatent-client1 (= $version)" 'header and pkg-config file of the latentd client library'

take latent usr/bin/latent usr/share/man/man1/latent.1.gz $completions/latent \
    usr/lib/systemd/system/latent-http.service usr/lib/systemd/system/latent-http.socket
for script in postinst prerm postrm; do
    install -m 755 "$here/latent.$script" "$root/DEBIAN/$script"
done
depends=$(libraries_of "$root"/usr/bin/*)
seal utils "$depends, ca-certificates" 'command to chat with the latentd model server' 'Recommends: latentd'

# The daemon takes all that is left, so that no installed file can be forgotten.
take latentd etc usr
find "$root" -type d -empty ! -name DEBIAN -delete
(cd "$root" && find etc -type f -printf '/%p\n' >DEBIAN/conffiles)
install -m 755 -t "$root/DEBIAN" "$here/postinst" "$here/prerm" "$here/postrm"
depends="$(libraries_of "$root"/usr/bin/*), systemd | systemd-standalone-sysusers"
if [ -z "$cublas" ]; then
    seal misc "$depends" 'model server, built for the CPU only' 'Recommends: latent'
    exit
fi
if owner=$(dpkg-query --search "$(realpath "$cublas")" 2>/dev/null); then
    depends="$depends, ${owner%%:*}"
else
    echo "No package owns $cublas. Machines that install latentd need cuBLASLt there, or where ldconfig finds it."
fi
seal misc "$depends" 'model server for NVIDIA GPUs and the CPU' 'Recommends: latent, libnccl2'
