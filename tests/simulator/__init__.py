"""Simulated GPUs: torch's own CUDA and NCCL code, on a machine with no GPU. See README.md."""
