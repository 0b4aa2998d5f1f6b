"""What was measured: the store of winners, sweeps, traces of searches, benchmark runs, and the dashboard."""

from tilewright.results.home import Home
from tilewright.results.record import Key, Record
from tilewright.results.store import Store

__all__ = ["Home", "Key", "Record", "Store"]
