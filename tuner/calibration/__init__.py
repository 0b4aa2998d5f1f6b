"""What makes the Hopper family's `constants.json`, `correction.json` and `shortlist.json`."""
