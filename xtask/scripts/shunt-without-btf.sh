#!/bin/sh -e
# Each of the lab's processes has a /sys of its own, so the BTF is hidden anew for each agent.
mount -t tmpfs none /sys/kernel/btf
exec "$0-itself" "$@"
