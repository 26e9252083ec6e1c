"""The commands and their options. Their work is imported when it is needed, so that --help answers at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import roundel

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(roundel.__version__)
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Distributed training, on Kubernetes or on this machine."""


@app.command()
def run(
    target: Annotated[list[str], typer.Argument(metavar="MANIFEST | -- COMMAND...", show_default=False)],
    workers: Annotated[int | None, typer.Option(min=1, help="Agents, each standing for a pod. Default: 1.")] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="Ranks for each worker. Default: 1.")] = None,
    max_restarts: Annotated[int | None, typer.Option(min=0, help="After failures. Default for a command: 0.")] = None,
    checkpoint_dir: Annotated[
        Path | None, typer.Option(help="Save here, and resume from here. Default: a new folder in ./checkpoints.")
    ] = None,
) -> None:
    """Run a job as local processes, through the same agent as in a pod.

    Give a manifest (job.yaml), whose counts the options override, or a command (-- python train.py).
    """
    from roundel.cli import local, local_job

    try:
        job = local_job.describe(
            target, workers=workers, processes=processes, max_restarts=max_restarts, checkpoint_dir=checkpoint_dir
        )
        code = local.run(job)
    except (OSError, ValueError) as error:
        print(f"roundel: {error}", file=sys.stderr)
        code = 2
    raise typer.Exit(code)
