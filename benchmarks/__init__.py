"""Times every family beside its peers. `python -m benchmarks --help` lists the commands."""
