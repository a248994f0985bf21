"""The TorchX component that runs `flowtt train`."""

from torchx import specs
from torchx.components import dist

# Resources for each rank, unless the job says otherwise.
CPUS_PER_RANK = 4
MEMORY_MB_PER_RANK = 32 * 1024
# By default torchrun does not pass on SIGUSR1, with which Slurm warns of a job's end, and dies of it.
SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"
# While torchrun shares its store with the ranks, a node that replaces a lost one never learns that store's address.
TORCHRUN_VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def train(
    *flags: str,
    nodes: int = 1,
    ranks: int = 1,
    gpus: int = -1,
    cpus: int = -1,
    memory_mb: int = -1,
    image: str = "flowtt-torchrec:latest",
    mounts: str = "",
    retries: int = 0,
    save_seconds: int = 600,
) -> specs.AppDef:
    """Train a DLRM with TT tables on one or more nodes.

    Args:
        flags: the flags of flowtt train, after a --
        nodes: the number of nodes
        ranks: the number of ranks on each node
        gpus: GPUs to request for each node; -1 is one for each rank
        cpus: CPUs to request for each node; -1 is 4 for each rank
        memory_mb: memory to request for each node; -1 is 32 GB for each rank
        image: for Kubernetes, an image in which this package is installed
        mounts: for Kubernetes, volumes, such as type=volume,src=CLAIM,dst=/shared
        retries: how often a failed job starts again, from its last checkpoint
        save_seconds: how long the ranks have to save after a signal, before torchrun kills them
    """
    if nodes < 1 or ranks < 1:
        raise ValueError(f"--nodes and --ranks must be at least 1, got {nodes} and {ranks}")
    if save_seconds < 0:
        raise ValueError(f"--save_seconds cannot be negative, got {save_seconds}")
    if retries and "--overwrite" in flags:
        raise ValueError("--retries resumes from the last checkpoint, which --overwrite would discard")
    resume = ["--resume"] if retries and "--resume" not in flags else []
    app = dist.ddp(
        "train",
        *flags,
        *resume,
        m="flowtt_torchrec",
        name="flowtt/flowtt-train",
        j=f"{nodes}x{ranks}",
        gpu=ranks if gpus < 0 else gpus,
        cpu=CPUS_PER_RANK * ranks if cpus < 0 else cpus,
        memMB=MEMORY_MB_PER_RANK * ranks if memory_mb < 0 else memory_mb,
        image=image,
        mounts=mounts.split(",") if mounts else None,
        max_retries=retries,
        env=TORCHRUN_VARIABLES | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(save_seconds)},
    )
    # The signals go on the command line, since Slurm would split a variable's value at its commas.
    (role,) = app.roles
    role.args[-1] = role.args[-1].replace("torchrun", f"torchrun --signals-to-handle {SIGNALS}", 1)
    return app
