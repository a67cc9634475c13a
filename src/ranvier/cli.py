"""The commands. Each parses its options and calls a recipe, imported late so that `--help` stays quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

app = typer.Typer(
    help="Fused, differentiable kernels for neural dynamics.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Device = Annotated[str | None, Option(help="Such as cpu or cuda:1.", show_default="the GPU if there is one")]
Folder = Annotated[Path | None, Option(help="Folder for the results.", show_default="a new one under runs/")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seed of the random numbers.")]


@app.command()
def info() -> None:
    """Show the versions, the devices and the back end that each device takes."""
    from ranvier.info import report

    print(report())


@app.command()
def classify(
    data: Annotated[
        Path | None,
        Option(help="An .npz with arrays x and y, or an HDF5 file of events.", show_default="handwritten digits"),
    ] = None,
    test: Annotated[
        Path | None, Option(help="Held-out samples, in the same form.", show_default="a quarter of the data")
    ] = None,
    duration: Annotated[float | None, Option(help="Use the events before this time only.", show_default="all")] = None,
    out: Folder = None,
    epochs: Annotated[int, Option(min=1, help="Passes over the training set.")] = 20,
    steps: Annotated[
        int, Option(min=1, max=100_000, help="Time steps for events, and for samples that have none.")
    ] = 64,
    hidden: Annotated[int, Option(min=1, max=16_384, help="Neurons in each of the two layers.")] = 128,
    batch_size: Annotated[int, Option(min=1, help="Samples per step, over all processes.")] = 64,
    learning_rate: Annotated[float, Option(help="AdamW's first rate; it falls along a cosine.")] = 5e-3,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Train a spiking classifier, report its accuracy and speed, and save its weights and a picture."""
    from ranvier.recipes.classify import classify as run

    run(
        data=data,
        test=test,
        duration=duration,
        out=out,
        epochs=epochs,
        steps=steps,
        hidden=hidden,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
        device=device,
    )
