#!/bin/sh
# Brings a site up. It runs as root, as the first process of new PID and mount namespaces, which
# are the login node. All else that runs there is the account's.
#
# Usage: boot.sh SITE SLURM_ROOT APPTAINER_ROOT BUSYBOX FARNODE
set -eu
site=$1
cd "$site"

# The cache and the build directory may be in root's home.
mkdir -p opt/slurm opt/apptainer
mount --bind "$2" opt/slurm
mount --bind "$3" opt/apptainer
cp "$4" opt/busybox
ln "$5" bin/farnode 2>/dev/null || cp "$5" bin/farnode

install etc/slurm.sh bin/slurm
for command in sbatch scancel sinfo squeue srun; do
    install etc/wrapper.sh "bin/$command"
done

# Under Debian's names, slurmd finds no GPUs and slurmstepd crashes.
for daemon in slurmctld slurmd slurmstepd; do
    ln -s "slurm/usr/sbin/$daemon-wlm" "opt/$daemon"
done

# The account gets a home, and Apptainer a directory that the site binds into every container.
awk -F: -v OFS=: -v home="$site/home" '$3 == 65534 { $6 = home } 1' /etc/passwd > etc/passwd
mount --bind etc/passwd /etc/passwd
settings=opt/apptainer/etc/apptainer/apptainer.conf
echo "bind path = $site/scratch" | cat "$settings" - > etc/apptainer.conf
mount --bind etc/apptainer.conf "$settings"

# `small` is soon full, and does not look like memory.
mkdir -p home data scratch run/controller memory small
mount -t tmpfs -o size=32m,nr_inodes=1000 none memory
mkdir memory/lower memory/upper memory/work
mount -t overlay -o lowerdir=memory/lower,upperdir=memory/upper,workdir=memory/work none small
chown 65534:65534 home data scratch run run/controller memory small

setpriv --reuid 65534 --regid 65534 --clear-groups \
    unshare --map-current-user --keep-caps --net --mount sh etc/cluster.sh "$site" &

# This shell stays, to reap orphans.
wait
