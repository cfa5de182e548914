#!/bin/sh
# Usage: build-image.sh DIR
# As root, makes DIR/root.img and DIR/vmlinuz: Debian 12 with systemd, the libraries that the packages need, and a root
# shell on the second serial port. A copy of this script marks the work as done.
set -eu

dir=$1 suite=bookworm
cmp -s "$0" "$dir/built-by" && exit
[ "$(id -u)" = 0 ] || exec sudo "$0" "$dir"

system=systemd-sysv,dbus,libpam-systemd,sudo,procps,linux-image-cloud-amd64
libraries=libjansson4,libpcre2-8-0,libutf8proc2,libedit2,libcurl4,libmicrohttpd12,libinih1,libcsv3,libmd4c0,liburing2,libprotobuf-c1,ca-certificates
# This machine's own source of Debian packages, or debootstrap's if it has none.
# shellcheck disable=SC2016 # apt expands it
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $suite" | head -n 1)

root=$dir/root
rm -rf --one-file-system "$root" "$dir/root.img" "$dir/built-by"
mkdir -p "$root/etc/dpkg/dpkg.cfg.d"
echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/quick"
echo "Building a Debian image in $dir; this takes some minutes, once"
debootstrap --variant=minbase --arch=amd64 --include="$system,$libraries" $suite "$root" ${mirror:+"$mirror"} >"$dir/log"

# The cloud kernel has NVMe and ext4 built in, so it needs neither modules nor an initial RAM disk.
mv "$root"/boot/vmlinuz-* "$dir/vmlinuz"
rm -rf --one-file-system "$root"/boot/initrd* "$root"/usr/lib/modules "$root"/var/cache/apt/archives/*.deb
echo guest >"$root/etc/hostname"
echo '127.0.0.1 localhost guest' >"$root/etc/hosts"

# Each line in is a command in base64; each line out is its exit status and its output in base64.
cat >"$root/usr/local/sbin/test-shell" <<'SCRIPT'
#!/bin/bash
exec <>/dev/ttyS1 >&0
stty raw -echo
echo ready
while read -r command; do
    bash -ec "$(base64 -d <<<"$command")" </dev/null >/run/test-output 2>&1
    echo "$? $(base64 -w 0 /run/test-output)"
    rm /run/test-output
done
SCRIPT
chmod +x "$root/usr/local/sbin/test-shell"
cat >"$root/etc/systemd/system/test-shell.service" <<'UNIT'
[Unit]
After=systemd-logind.service systemd-user-sessions.service
[Service]
ExecStart=/usr/local/sbin/test-shell
UNIT
ln -s ../test-shell.service "$root/etc/systemd/system/multi-user.target.wants/"
# Without udev, the console's getty would wait for a device that is never announced.
ln -s /dev/null "$root/etc/systemd/system/serial-getty@.service"

mke2fs -q -t ext4 -d "$root" "$dir/root.img" 2G
rm -rf --one-file-system "$root"
cp "$0" "$dir/built-by"
chown -R "${SUDO_UID:-0}" "$dir"
