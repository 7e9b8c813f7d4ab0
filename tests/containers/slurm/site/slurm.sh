#!/bin/sh
# Runs one of Slurm's own commands in the cluster's network, from the login node or from a job.
#
# Usage: SITE/bin/slurm COMMAND ARGUMENT...
site=${0%/bin/*}
program=$site/opt/slurm/usr/bin/$1
shift

. "$site/etc/libraries.sh"
read -r network < "$site/run/network"
if [ "$(readlink /proc/self/ns/net)" = "$network" ]; then
    exec "$program" "$@"
fi
read -r cluster < "$site/run/cluster.pid"
exec nsenter --target "$cluster" --user --net --preserve-credentials "$program" "$@"
