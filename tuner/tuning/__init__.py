"""From problems to records: how hard to search, one problem's search and races, a whole workload, and its summary."""
