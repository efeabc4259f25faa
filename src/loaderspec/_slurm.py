"""Turning the tasks that Slurm's `srun` starts into the ranks of one run."""

import os
import re

from loaderspec._errors import DataError

# Step ids from here on are those of a batch script's or `salloc`'s shell, which is one process in any job.
_FIRST_SHELL_STEP = 0xFFFFFFF0
_FIRST_PORT, _PORTS = 20000, 10000


def adopt_slurm_ranks() -> None:
    """Sets `RANK`, `WORLD_SIZE` and their like from Slurm's variables, unless a launcher has set them."""
    given = os.environ
    step = given.get("SLURM_STEP_ID") or given.get("SLURM_STEPID")
    if "RANK" in given or step is None or not 0 <= int(step) < _FIRST_SHELL_STEP:
        return
    world_size = int(_first_of("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1)
    if world_size == 1:
        return
    rank, local_rank, node = (int(given.get(f"SLURM_{name}", 0)) for name in ("PROCID", "LOCALID", "NODEID"))
    tasks = _tasks_by_node(_first_of("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE") or str(world_size))
    if node >= len(tasks) or rank != sum(tasks[:node]) + local_rank:
        raise DataError(
            "Each machine's ranks must be consecutive, and Slurm's are not. Give srun --distribution=block."
        )
    found = {"RANK": rank, "WORLD_SIZE": world_size, "NODE_RANK": node}
    found |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": tasks[node]}
    given.update({name: str(value) for name, value in found.items()})
    hosts = _first_of("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    given.setdefault("MASTER_ADDR", _first_host(hosts) if hosts and len(tasks) > 1 else "127.0.0.1")
    # Different jobs, steps and restarts that share a machine must get different ports.
    number = 97 * int(_first_of("SLURM_JOB_ID", "SLURM_JOBID") or 0) + 11 * int(given.get("SLURM_RESTART_COUNT", 0))
    given.setdefault("MASTER_PORT", str(_FIRST_PORT + (number + int(step)) % _PORTS))


def _first_of(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _tasks_by_node(text: str) -> list[int]:
    """Reads Slurm's count of tasks on each machine, in which "2(x3),1" means [2, 2, 2, 1]."""
    return [int(tasks) for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def _first_host(hosts: str) -> str:
    """Returns the first host of Slurm's list: of "gpu[07-09,12],login1", that is "gpu07"."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).partition(",")[0]
