#!/bin/bash
# Run a command beside a one-node Slurm, in a network namespace that has only loopback, and stop Slurm after.
# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
#
#     scripts/with_slurm.sh python -m pytest tests/pipeline/execution/test_slurm.py
set -euo pipefail

if [[ -z ${PATCHFOLD_TEST_SLURM:-} ]]; then
    PATCHFOLD_TEST_SLURM=1 exec unshare --net bash "$0" "$@"
fi
ip link set lo up
ip addr add 127.0.0.2/8 dev lo  # without a second address, Slurm's name look-ups find no IPv4

host=$(hostname -s)
state_directory=$(mktemp -d)
chmod 755 "$state_directory"
mkdir "$state_directory/state" "$state_directory/spool"
daemon_pids=()
stop_slurm() {
    scancel --me --quiet || true
    for _ in $(seq 50); do [[ -z $(squeue --noheader) ]] && break; sleep 0.2; done
    kill "${daemon_pids[@]}" 2>/dev/null || true
    wait
    rm -rf "$state_directory"
}
trap stop_slurm EXIT

export SLURM_CONF=$state_directory/slurm.conf
cat > "$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$state_directory/munge.sock
StateSaveLocation=$state_directory/state
SlurmdSpoolDir=$state_directory/spool
SlurmctldPidFile=$state_directory/slurmctld.pid
SlurmdPidFile=$state_directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=debug Nodes=$host Default=YES State=UP
END

mungekey --create --keyfile="$state_directory/munge.key"
munged --foreground --socket="$state_directory/munge.sock" --key-file="$state_directory/munge.key" \
    --pid-file="$state_directory/munge.pid" --seed-file="$state_directory/munge.seed" &> "$state_directory/munged.log" &
daemon_pids+=($!)
for _ in $(seq 50); do [[ -S $state_directory/munge.sock ]] && break; sleep 0.1; done
for daemon in slurmctld slurmd; do
    $daemon -D &> "$state_directory/$daemon.log" &
    daemon_pids+=($!)
done

for _ in $(seq 60); do
    if [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]; then
        "$@"
        exit
    fi
    sleep 0.5
done
tail "$state_directory"/*.log >&2
echo "Slurm did not start." >&2
exit 1
