#!/bin/bash
# sbatch [--nodes N] slurm/train.sbatch CONFIG.toml [key=value ...]
# The trainer takes the first train.ranks GPUs, and engines take all the others.
# For a container, set INSTAR_IMAGE and INSTAR_MOUNTS (Pyxis), or INSTAR_WRAPPER="apptainer exec --nv instar.sif".
#SBATCH --job-name=instar
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
: "${1:?give a config: sbatch slurm/train.sbatch CONFIG.toml}"

place=(--ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=1)
if [[ -n ${INSTAR_IMAGE:-} ]]; then
    place+=(--container-image="$INSTAR_IMAGE" --container-workdir="$PWD")
    place+=(--container-mounts="$PWD:$PWD${INSTAR_MOUNTS:+,$INSTAR_MOUNTS}")
fi
read -ra wrapper <<<"${INSTAR_WRAPPER:-}"

# Ten minutes before the limit: SIGTERM has the trainer save, and the next life of this job resumes.
late=
trap 'late=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
srun "${place[@]}" "${wrapper[@]}" instar run --slurm "$@" &
step=$!
wait $step
code=$?
if [[ -n $late ]]; then
    wait $step
    code=$?
    ((code != 0 && ${SLURM_RESTART_COUNT:-0} < ${INSTAR_MAX_REQUEUES:-50})) && scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
