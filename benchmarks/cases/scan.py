from benchmarks.cases._scan_chunked import cases, draw  # noqa: F401
