"""Runs the command as `python -m meshmae_jax.cli`."""

from meshmae_jax.cli import main

if __name__ == "__main__":
    main()
