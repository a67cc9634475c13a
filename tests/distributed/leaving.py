"""How the scripts that run under torchrun end."""

import os

import torch.distributed as dist


def leave():
    """Ends a process whose checks have all passed.

    A device mesh keeps gloo's threads alive after the group is destroyed, and one that is still running while the
    interpreter shuts down can abort the process. So the ranks meet, and then exit without that shutdown.
    """
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)
