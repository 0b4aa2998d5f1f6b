"""`python -m tilewright.tuner` is the `tilewright` command."""

from tilewright.tuner.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
