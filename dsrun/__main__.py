"""`python -m dsrun` is the dsrun command."""

from dsrun.cli.main import main

if __name__ == "__main__":
    main()
