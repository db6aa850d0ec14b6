"""`python -m oribi` is the `oribi` command."""

from oribi.experiments.cli import main

if __name__ == "__main__":
    main()
