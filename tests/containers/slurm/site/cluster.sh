#!/bin/sh
# Starts the controller and the compute nodes, in a network with no way out. It runs as the account,
# and has capabilities only in its own user namespace. The daemons have none.
#
# Usage: cluster.sh SITE
set -eu
site=$1
cd "$site"

opt/busybox ip link set lo up
# Slurm resolves no address while 127.0.0.1 is the only one.
opt/busybox ip address add 127.0.0.2/8 dev lo
mount -t tmpfs none /sys/fs/cgroup
readlink /proc/self/ns/net > run/network
echo $$ > run/cluster.pid

. etc/libraries.sh
setpriv --inh-caps=-all --ambient-caps=-all opt/slurmctld -D &
for node in n1 n2; do
    unshare --pid --fork --mount-proc sh etc/compute-node.sh "$site" "$node" &
done
wait
