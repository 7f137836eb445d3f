"""`ckptd demo`."""

import click


@click.command()
@click.option("--stay", is_flag=True, help="Keep the daemon up, with runs to explore on its page.")
def demo(stay: bool) -> None:
    """Train a small model beside a daemon, damage a save, diverge, and roll back."""
    from ckptd.cli import demo_run

    demo_run.run(stay=stay)
