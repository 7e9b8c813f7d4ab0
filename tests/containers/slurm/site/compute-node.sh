#!/bin/sh
# One compute node, with processes and a /tmp of its own. Of the login node's /tmp it sees only the
# site's directory, which is the shared file system.
#
# Usage: compute-node.sh SITE NODE
set -eu
site=$1
node=$2

own_tmp=$site/run/$node/tmp
mkdir -p "$own_tmp" "$site/run/$node/spool"
mount -t tmpfs none "$own_tmp"
mkdir -p "$own_tmp/${site#/tmp/}"
mount --rbind "$site" "$own_tmp/${site#/tmp/}"
mount --rbind "$own_tmp" /tmp
cd /

setpriv --inh-caps=-all --ambient-caps=-all \
    "$site/opt/slurmd" -D -N "$node" -d "$site/opt/slurmstepd" &

# This shell stays, to reap orphans.
wait
