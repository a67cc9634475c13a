from tests.contract.entries._scan_chunked import ENTRIES  # noqa: F401
