#!/bin/sh
# Powers one host on and keeps it running across reboots. Run as root, in the host's folder.
# Usage: boot.sh start CGROUP... -- NETWORK_NAMESPACE NSPAWN_OPTION...
set -eu
umask 022

if [ "$1" = start ]; then
    shift
    # Before anything else, so that whoever empties these cgroups has stopped the host.
    while [ "$1" != -- ]; do
        echo $$ >"$1/cgroup.procs"
        shift
    done
    namespace=$2
    shift 2
    exec setsid --fork nsenter --net="$namespace" unshare --mount sh "$0" supervise "$@" \
        </dev/null >>boot.log 2>&1
fi
shift

# From here on, mounts are private and vanish with the host. nspawn keeps its own state under /run.
mount -t tmpfs tmpfs /run
rm -rf work
mkdir -p upper work root
# volatile skips fsync: the disk need not outlive this machine's own crash.
mount -t overlay overlay -o lowerdir=image,upperdir=upper,workdir=work,volatile root
if [ ! -e root/home/spark/.ssh ]; then
    tar -C files -c . | tar -C root -x --no-same-owner --keep-directory-symlink --no-overwrite-dir
    chown -R 1000:1000 root/home/spark
fi

# The image's nspawn, run by the image's loader: every machine gets the same release, and installs none.
libraries=$(echo image/usr/lib/*-linux-gnu)
loader=$(echo "$libraries"/ld-linux-*.so.?)
while :; do
    # The network namespace outlives a reboot, which on a real host forgets addresses and firewall rules.
    ip -batch network.ip
    echo 0 >/proc/sys/net/ipv4/ip_forward
    if [ -x root/usr/sbin/nft ]; then chroot root /usr/sbin/nft flush ruleset; fi
    status=0
    env -i SYSTEMD_NSPAWN_LOCK=0 SYSTEMD_NSPAWN_TMPFS_TMP=0 SYSTEMD_NSPAWN_API_VFS_WRITABLE=network \
        "$loader" --library-path "$libraries:$libraries/systemd" image/usr/bin/systemd-nspawn \
        --quiet --boot --directory=root --register=no --keep-unit --settings=no --console=passive \
        --resolv-conf=off --timezone=off --link-journal=no --capability=CAP_NET_ADMIN,CAP_IPC_LOCK \
        "$@" || status=$?
    # 133 is nspawn's word for "the host asked for a reboot".
    [ "$status" = 133 ] || exit "$status"
done
