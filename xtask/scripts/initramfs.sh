#!/busybox sh
# shellcheck shell=dash
# A guest's first process: it mounts the disks and the usual file systems, and hands over to the payload.
set -eu
[ $$ = 1 ] || { echo "this runs only as a guest's first process" >&2; exit 1; }

/busybox mkdir -p /bin /dev /guest
/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
for module in /*.ko; do [ ! -e "$module" ] || insmod "$module"; done

mount -t ext4 -o noatime,noinit_itable /dev/vda /guest
mount -t ext4 -o ro /dev/vdb /guest/usr/lib/modules
mount -t ext4 -o ro /dev/vdc /guest/payload
mount -t devtmpfs dev /guest/dev
mount -t proc proc /guest/proc
mount -t sysfs sys /guest/sys
mount -t cgroup2 cgroup2 /guest/sys/fs/cgroup
mount -t tmpfs run /guest/run
mount -t tmpfs tmp /guest/tmp
chroot /guest /bin/busybox --install -s /busybox

# BusyBox comes last, since its `ip` and `tc` are lesser ones.
export PATH=/payload:/usr/sbin:/usr/bin:/busybox HOME=/root
exec /busybox switch_root /guest /payload/init
