#!/bin/sh
# The batch script of every farnode job: job.sh FARNODE POD_DIRECTORY

# Slurm's warning of the time limit must not kill a job that is only starting.
trap '' USR1
umask 077
# The provider takes a missing log to mean that this machine cannot see the directory.
exec >>"$2/supervisor.log" 2>&1
if [ ! -x "$1" ]; then
    echo "the compute node cannot run $1; put farnode on a file system that it mounts"
    exit 1
fi
exec "$1" slurm-helper job "$2"
