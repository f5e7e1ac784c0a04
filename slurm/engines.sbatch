#!/bin/bash
# sbatch [--nodes N] slurm/engines.sbatch RUN_DIR
# Fills a second allocation with engines for a live train.sbatch. It ends with that job, or drains at its own limit.
# It takes the same container settings.
#SBATCH --job-name=instar-engines
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
set -u
: "${1:?give the folder of a run: sbatch slurm/engines.sbatch RUN_DIR}"

place=(--ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE")
if [[ -n ${INSTAR_IMAGE:-} ]]; then
    place+=(--container-image="$INSTAR_IMAGE" --container-workdir="$PWD")
    place+=(--container-mounts="$PWD:$PWD${INSTAR_MOUNTS:+,$INSTAR_MOUNTS}")
fi
read -ra wrapper <<<"${INSTAR_WRAPPER:-}"
srun "${place[@]}" "${wrapper[@]}" instar join "$1"
