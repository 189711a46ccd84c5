"""Settings that locate a fault on a GPU, or route NCCL around it. From NVIDIA's manuals."""

# Slow, but a failing kernel then raises at the line that launched it.
BLOCKING_LAUNCHES = {"CUDA_LAUNCH_BLOCKING": "1"}
_NO_P2P = {"NCCL_P2P_DISABLE": "1"}
_NO_CUMEM = {"NCCL_CUMEM_HOST_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
_NO_INFINIBAND = _NO_P2P | _NO_CUMEM | {"NCCL_IB_DISABLE": "1"}
# Each entry is the whole set to apply, and gives up more speed than the one before it.
FALLBACKS = [_NO_P2P, _NO_CUMEM, _NO_INFINIBAND, _NO_INFINIBAND | {"NCCL_SHM_DISABLE": "1"}]

_CAUSES = {
    "NCCL_SHM_DISABLE": (
        "Shared memory is at fault, and sockets are much slower. In Docker, add "
        "--shm-size=1g --ulimit memlock=-1; under systemd, set RemoveIPC=no in logind.conf."
    ),
    "NCCL_IB_DISABLE": (
        "InfiniBand is at fault, or both peer-to-peer and cuMem host memory are. Take the "
        "settings away one at a time to see which are needed."
    ),
    "NCCL_CUMEM_HOST_ENABLE": (
        "cuMem host memory or NVLink SHARP is at fault. The first needs NUMA support (in Docker, "
        "--cap-add SYS_NICE); the second is only on NVSwitch machines."
    ),
    "NCCL_P2P_DISABLE": (
        "Direct transfer between the GPUs is at fault, most often because of PCI ACS or the "
        "IOMMU (VT-d). `nvidia-smi topo -p2p p` shows which pairs claim to support it."
    ),
}


def as_shell(settings: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def likely_cause(settings: dict[str, str]) -> str:
    """What is probably broken, given the first entry of FALLBACKS that worked."""
    return next(cause for name, cause in _CAUSES.items() if name in settings)
