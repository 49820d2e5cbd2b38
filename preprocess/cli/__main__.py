"""Runs the command as `python -m meshmae_preprocess.cli`."""

from meshmae_preprocess.cli import main

if __name__ == "__main__":
    main()
