"""robusttrain beside a bare DDP loop, Lightning and Accelerate. See docs/performance.md."""
