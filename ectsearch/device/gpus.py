"""Detection of usable GPUs. `torch.cuda.device_count()` queries NVML, which also counts unusable ones."""

import logging
import re
import warnings

import torch

logger = logging.getLogger(__name__)


def find_usable_gpus() -> list[int]:
    """Return the CUDA indices of the GPUs that torch can use, and log the reason for each GPU that it cannot.

    This creates no CUDA context, which would block the workers from using a GPU in exclusive-process mode.
    """
    if not torch.cuda.device_count():
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        logger.warning(
            "Using the CPU: torch %s cannot initialize CUDA (%s). Install a torch build that the driver supports.",
            torch.__version__,
            str(error).strip().partition("\n")[0],
        )
        return []
    indices = []
    for index in range(torch.cuda.device_count()):
        capability = torch.cuda.get_device_capability(index)
        # ROCm builds name their architectures differently.
        if torch.version.hip or any(_is_compatible(name, capability) for name in torch.cuda.get_arch_list()):
            indices.append(index)
        else:
            logger.warning(
                "Not using GPU %d (%s): torch %s has no kernels for compute capability %d.%d. Install a torch build "
                "for an older CUDA version.",
                index,
                torch.cuda.get_device_name(index),
                torch.__version__,
                *capability,
            )
    return indices


def _is_compatible(architecture: str, capability: tuple[int, int]) -> bool:
    """Return whether kernels built for `architecture` run on a GPU of compute `capability`.

    A binary (`sm_80`) runs on later minor versions of its major version, and PTX (`compute_80`) on any later version.
    """
    target = divmod(int(re.sub(r"\D", "", architecture)), 10)
    return target <= capability and (architecture.startswith("compute") or target[0] == capability[0])
