#!/bin/sh
# Runs the end-to-end scenarios in a guest, and stops it.
[ $$ = 1 ] || { echo "this runs only as a guest's first process" >&2; exit 1; }

set --
while read -r filter; do set -- "$@" "$filter"; done < /payload/filters
# shellcheck source=/dev/null
. /payload/environment
[ ! -e /proc/modules ] || modprobe -a br_netfilter tun virtio_net
ip link set eth0 name nic0 && ip link set eth1 name nic1
export LAB_NICS=/nics
touch $LAB_NICS && mount --bind /proc/self/ns/net $LAB_NICS
uname -srm
if e2e --list "$@" | grep ': test$' > /dev/null; then
    e2e "$@" && echo "The scenarios passed"
else
    echo "No scenario matches"
fi
reboot -f
