"""The variables that each rank starts with."""

import json
from collections.abc import Mapping, Sequence

from roundel.agent.protocol import Config, Member, endpoint

_LONGEST_VALUE = 128 * 1024 - 64  # Linux refuses to start a process with a longer variable.


def for_rank(
    config: Config, members: Sequence[Member], local_rank: int, *, cpus: float, inherited: Mapping[str, str]
) -> dict[str, str]:
    """`cpus` is this worker's share of the processors."""
    rank, size = config.worker * config.processes + local_rank, config.workers * config.processes
    master = members[0]
    threads = max(1, int(cpus / config.processes))
    defaults = {
        "OMP_NUM_THREADS": threads,
        "TF_NUM_INTRAOP_THREADS": threads,
        "PYTHONUNBUFFERED": 1,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
    }
    torchrun = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": config.processes,
        "GROUP_RANK": config.worker,
        "GROUP_WORLD_SIZE": config.workers,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": size,
        "MASTER_ADDR": master.address,
        "MASTER_PORT": master.ports[-2],
        "TORCHELASTIC_RUN_ID": config.run_id,
        "TORCHELASTIC_RESTART_COUNT": config.gang,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    horovod = {
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": master.address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": master.ports[-1],
        "HOROVOD_HOSTNAME": f"worker-{config.worker}",
        "HOROVOD_RANK": rank,
        "HOROVOD_SIZE": size,
        "HOROVOD_LOCAL_RANK": local_rank,
        "HOROVOD_LOCAL_SIZE": config.processes,
        "HOROVOD_CROSS_RANK": config.worker,
        "HOROVOD_CROSS_SIZE": config.workers,
    }
    cluster = [endpoint(member.address, port) for member in members for port in member.ports[: config.processes]]
    tf_config = json.dumps({"cluster": {"worker": cluster}, "task": {"type": "worker", "index": rank}})
    optional = {
        "TF_CONFIG": tf_config if len(tf_config) <= _LONGEST_VALUE else None,
        "ROUNDEL_JOB": config.job,
        "ROUNDEL_CHECKPOINT_DIR": config.checkpoint_dir,
    }
    given = {name: value for name, value in optional.items() if value is not None}
    return {name: str(value) for name, value in {**defaults, **inherited, **torchrun, **horovod, **given}.items()}
