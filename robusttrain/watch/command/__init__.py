"""`robusttrain watch`: follow a job that knows nothing of us, and explain its stalls."""
