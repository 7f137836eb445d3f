"""`ckptd demo`."""

import click


@click.command()
def demo() -> None:
    """Train a small model beside a daemon, damage a save, diverge, and roll back."""
    from ckptd.cli import demo_run

    demo_run.run()
