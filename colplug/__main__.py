"""`python -m colplug` is the `colplug` command."""

from colplug.cli import main

if __name__ == "__main__":
    main()
