"""What makes the Hopper family's `constants.json` and `shortlist.json` from the shipped measurements."""
