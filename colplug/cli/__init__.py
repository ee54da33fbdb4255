"""The `colplug` command."""

from collections.abc import Sequence

from colplug.cli.start_up import tune_process


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. It exits with 0 for success, 1 for a failure and 2 for a malformed one."""
    if arguments is None:  # The process is the command's own, not another program's.
        tune_process()
    from colplug.cli.commands import run

    run(arguments)
