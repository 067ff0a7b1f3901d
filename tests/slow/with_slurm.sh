#!/usr/bin/env bash
# Runs a command beside a one-node Slurm, and stops that afterwards. It needs root.
#
# The daemons live in a network namespace that has only loopback, and keep their
# settings, key and state in a temporary directory. A Slurm on this machine is untouched.
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
  exec unshare --net --uts "$0" --inside "$@"
fi
shift
ip link set lo up
# With no address but 127.0.0.1, the C library tells Slurm that there is no IPv4.
ip address add 127.0.0.2/8 dev lo
hostname localhost

directory=$(mktemp -d)
daemons=()
stop() {
  if ((${#daemons[@]} == 3)); then
    timeout 10 scancel --signal=KILL --full --user=root 2>/dev/null || true
  fi
  kill "${daemons[@]}" 2>/dev/null || true
  wait
  rm -rf "$directory"
}
trap stop EXIT

# wait_for COMMAND...: retries the command for 30 seconds.
wait_for() {
  local end=$((SECONDS + 30))
  while ((SECONDS < end)); do
    "$@" && return
    sleep 0.2
  done
  tail -n 20 "$directory"/*.log >&2
  echo "Error: Slurm did not start." >&2
  exit 1
}

node_is_idle() { [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]; }

chmod 755 "$directory"
mkdir "$directory/state" "$directory/spool"
export SLURM_CONF=$directory/slurm.conf LWRNNLM_TEST_SLURM=1
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$directory/munge.socket
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=main Nodes=localhost Default=YES
PartitionName=other Nodes=localhost
END

mungekey --create --keyfile="$directory/munge.key"
munged --foreground --key-file="$directory/munge.key" --socket="$directory/munge.socket" \
  --pid-file="$directory/munged.pid" --seed-file="$directory/munged.seed" \
  >"$directory/munged.log" 2>&1 &
daemons+=($!)
wait_for test -S "$directory/munge.socket"
for daemon in slurmctld slurmd; do
  "$daemon" -D >"$directory/$daemon.log" 2>&1 &
  daemons+=($!)
done
wait_for node_is_idle
"$@"
