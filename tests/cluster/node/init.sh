#!/bin/sh
# A node's first process, in systemd's place.
set -eu
[ $$ = 1 ] || { echo "this runs only as a guest's first process" >&2; exit 1; }

mkdir -p /dev/pts /dev/shm /etc/cni/net.d /etc/kubernetes /var/log
mount -t devpts devpts /dev/pts
mount -t tmpfs shm /dev/shm
mount -t bpf bpf /sys/fs/bpf
mount -t securityfs security /sys/kernel/security
mount --make-rshared /
modprobe --all virtio_net virtio_rng overlay br_netfilter
sysctl -qw net.ipv4.ip_forward=1

# The last digit of the card's address is the node's number.
number=$(sed 's/.*\(.\)$/\1/' /sys/class/net/eth0/address)
hostname "n$number"
ip link set lo up
ip link set eth0 up
ip address add "192.0.2.1$number/24" dev eth0
ip route add default via 192.0.2.1
for peer in 1 2; do
    [ "$peer" = "$number" ] || ip route add "10.244.$peer.0/24" via "192.0.2.1$peer"
done
iptables -t nat -A POSTROUTING -s 10.244.0.0/16 ! -d 10.244.0.0/16 -j MASQUERADE

if [ "$number" = 1 ]; then
    plugin='"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true'
else
    plugin='"type": "ptp"'
fi
cat > /etc/cni/net.d/10-pods.conflist <<END
{
  "cniVersion": "1.0.0",
  "name": "pods",
  "plugins": [
    {$plugin, "ipam": {"type": "host-local", "subnet": "10.244.$number.0/24", "routes": [{"dst": "0.0.0.0/0"}]}},
    {"type": "portmap", "capabilities": {"portMappings": true}},
    {"type": "bandwidth", "capabilities": {"bandwidth": true}}
  ]
}
END

# Collecting garbage and statistics would take most of an emulated processor.
export GOGC=300
containerd --config /payload/containerd.toml >> /var/log/containerd.log 2>&1 &
workload node &
{
    until [ -e /etc/kubernetes/kubelet.conf ] && [ -S /run/containerd/containerd.sock ]; do sleep 1; done
    kubelet --config /payload/kubelet.yaml --kubeconfig /etc/kubernetes/kubelet.conf \
        --node-ip "$(cat /etc/kubernetes/node-ips)" --housekeeping-interval 5m >> /var/log/kubelet.log 2>&1
} &

# BusyBox's `reboot` sends this signal.
trap 'kill -KILL -1; sleep 1; sync; reboot -f' TERM
echo "Boot $(cat /proc/sys/kernel/random/boot_id)"
wait
