"""What makes the Hopper family's `fits/` and `shortlist.json`."""
