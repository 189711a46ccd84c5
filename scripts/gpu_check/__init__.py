"""Everything that only a real GPU can show, in one command. See docs/gpu-check.md."""
