#!/bin/bash
# What the provider finds as sbatch, squeue and the others. It notes the call, and runs the real
# command. If the test has written a fault, that script runs instead, with the real command as "$@".
site=${0%/*/*}
name=${0##*/}
echo "$EPOCHREALTIME $name $*" >> "$site/run/calls"

set -- "$site/bin/slurm" "$name" "$@"
if { fault=$(< "$site/faults/$name"); } 2>/dev/null; then
    exec sh -c "$fault" "$name" "$@"
fi
exec "$@"
