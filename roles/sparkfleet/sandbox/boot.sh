#!/bin/sh
# Boots one host, again at each reboot. Arguments go to systemd-nspawn.
# Runs as root in the host's folder and network namespace, and in a mount namespace of its own.
set -eu
umask 022
# If the machine runs out of memory all the same, the hosts go before its own programs.
echo 500 >/proc/self/oom_score_adj || true

# Mounts are private and vanish with the host, and so does the state that nspawn keeps under /run.
mount -t tmpfs tmpfs /run
rm -rf work
mkdir -p upper work root
# volatile skips fsync: the disk need not outlive this machine's own crash.
mount -t overlay overlay -o lowerdir=image,upperdir=upper,workdir=work,volatile,nodev root
# Only before the host has ever run: a link that it left on its disk would lead to this machine's files.
if [ -e first-boot ]; then
    tar -C files -c . | tar -C root -x --no-same-owner --keep-directory-symlink --no-overwrite-dir
    chown -R 1000:1000 root/home/spark
    rm first-boot
fi

# The image's nspawn, run by the image's loader: every machine gets the same release, and installs none.
libraries=$(echo image/usr/lib/*-linux-gnu)
loader=$(echo "$libraries"/ld-linux-*.so.?)
while :; do
    # The network namespace outlives a reboot, which on a real host forgets its addresses.
    ip -batch network.ip
    echo 0 >/proc/sys/net/ipv4/ip_forward
    status=0
    env -i SYSTEMD_NSPAWN_LOCK=0 SYSTEMD_NSPAWN_TMPFS_TMP=0 SYSTEMD_NSPAWN_API_VFS_WRITABLE=network \
        "$loader" --library-path "$libraries:$libraries/systemd" image/usr/bin/systemd-nspawn \
        --quiet --boot --directory=root --register=no --keep-unit --settings=no --console=passive \
        --resolv-conf=off --timezone=off --link-journal=no "$@" || status=$?
    # 133 is nspawn's word for "the host asked for a reboot".
    [ "$status" = 133 ] || exit "$status"
done
