#!/bin/sh
# Runs a command where there is only loopback, and where all that it starts ends with it. Slurm needs root.
# Ray must never start outside: it asks cloud metadata addresses, whatever its settings.
export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0  # the second keeps it on loopback
exec unshare --net --uts --pid --fork --kill-child --mount-proc sh -ec '
    export PATH="$PATH:/usr/sbin:/sbin"
    ip link set lo up
    ip addr add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo finds nothing for Slurm
    hostname localhost
    "$@"' _ "$@"
