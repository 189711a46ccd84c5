"""Write what torch says of each GPU to a JSON file, after running a kernel there.

It has a process of its own, since CUDA may hang, and would keep memory on every card.
"""

import json
import sys
from pathlib import Path

import torch


def describe_gpu(index: int) -> dict[str, str]:
    if torch.ones(8, device=f"cuda:{index}").sum().item() != 8:
        sys.exit(f"GPU {index} gave a wrong sum.")
    free, total = torch.cuda.mem_get_info(index)
    major, minor = torch.cuda.get_device_capability(index)
    memory = f"{free / 2**30:.0f} of {total / 2**30:.0f} GiB free"
    facts = f"compute capability {major}.{minor}, {memory}"
    return {"name": torch.cuda.get_device_name(index), "facts": facts}


def describe_torch() -> str:
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "none"
    try:
        cudnn = str(torch.backends.cudnn.version())
    except RuntimeError as error:  # such as another cuDNN on LD_LIBRARY_PATH
        cudnn = f"unusable ({error})"
    return f"{torch.__version__}, CUDA {torch.version.cuda}, cuDNN {cudnn}, NCCL {nccl}"


if __name__ == "__main__":
    if not torch.cuda.is_available():
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        sys.exit(f"torch {torch.__version__}, built {build}, finds no GPU.")
    gpus = [describe_gpu(index) for index in range(torch.cuda.device_count())]
    Path(sys.argv[1]).write_text(json.dumps({"gpus": gpus, "torch": describe_torch()}))
