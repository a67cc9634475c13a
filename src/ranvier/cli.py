"""The commands. Each parses its options and calls a recipe, imported late so that `--help` stays quick."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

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


@app.command()
def cortex(
    model: Annotated[Literal["gcal", "gcl", "al", "l", "lissom"] | None, Option(show_default="gcal")] = None,
    density: Annotated[float | None, Option(min=4, help="V1's units to a unit of length.", show_default="48")] = None,
    area: Annotated[float | None, Option(help="The length of V1's side.", show_default="1")] = None,
    iterations: Annotated[int | None, Option(min=1, help="Images a stream.", show_default="10000")] = None,
    streams: Annotated[
        int | None, Option(min=1, help="Maps to grow, each from its own seed.", show_default="1")
    ] = None,
    pattern: Annotated[Literal["blobs", "gratings", "disks"] | None, Option(show_default="blobs")] = None,
    images: Annotated[Path | None, Option(help="A folder of pictures to learn from, in place of a pattern.")] = None,
    contrast: Annotated[float | None, Option(help="The input's peak, in per cent.", show_default="100")] = None,
    periodic: Annotated[bool | None, Option("--periodic", help="Join the sheets' opposite edges.")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="The first stream's seed.", show_default="0")] = None,
    out: Folder = None,
    resume: Annotated[Path | None, Option(help="Go on with the run in this folder, with its settings.")] = None,
    checkpoint_every: Annotated[float, Option(min=0, help="Seconds between checkpoints.")] = 10.0,
    device: Device = None,
) -> None:
    """Grow an orientation map in a model of the visual cortex, and save its picture and figures."""
    from ranvier.recipes.cortex import grow_maps

    network = {"model": model, "density": density, "area": area, "periodic": periodic, "seed": seed}
    stream = {"pattern": pattern, "images": images, "contrast": contrast, "iterations": iterations, "streams": streams}
    grow_maps(network | stream, out=out, resume=resume, checkpoint_every=checkpoint_every, device=device)


@app.command()
def denoise(
    image: Annotated[Path, Argument(help="A PNG, TIFF, JPEG or WebP file.")],
    out: Annotated[Path, Option("--out", "-o", help="The file to write; its ending gives the format.")],
    sigma: Annotated[
        float | None,
        Option(help="The noise's standard deviation as a share of the full range.", show_default="estimated"),
    ] = None,
    prior: Annotated[Path | None, Option(help="From train-prior.", show_default="the one that is shipped")] = None,
    local: Annotated[bool, Option("--local", help="Estimate the noise patch by patch; much slower.")] = False,
    steps: Annotated[int, Option(min=0, help="Draw a posterior sample in this many steps, such as 100.")] = 0,
    seed: Seed = 0,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    device: Device = None,
) -> None:
    """Remove Gaussian noise from an image, keeping its size, depth and channels."""
    from ranvier.recipes.denoise import denoise as run

    run(image, out, sigma=sigma, prior_path=prior, local=local, steps=steps, seed=seed, force=force, device=device)


@app.command()
def train_prior(
    folder: Annotated[Path | None, Argument(help="Clean pictures.", show_default="four of scikit-image's")] = None,
    out: Folder = None,
    size: Annotated[int, Option(min=2, max=32, help="The side of a patch.")] = 7,
    scale_mixture: Annotated[
        bool, Option("--scale-mixture/--grid", help="20 widths about zero, or 125 evenly spaced means.")
    ] = True,
    random_start: Annotated[bool, Option("--random-start", help="Start from random filters, not cosines.")] = False,
    steps: Annotated[int, Option(min=1, help="Optimiser steps.")] = 3000,
    batch_size: Annotated[int, Option(min=1, max=1_000_000, help="Patches per step, each with its own noise.")] = 256,
    filter_rate: Annotated[float, Option(help="The filters' learning rate.")] = 2e-2,
    weight_rate: Annotated[float | None, Option(help="The weights'.", show_default="1e-3, or 1e-4 for a grid")] = None,
    decay: Annotated[bool, Option(help="Let both rates fall along a cosine.")] = True,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Train a patch prior for `denoise`, and save it with a picture of its filters and potentials."""
    from ranvier.recipes.train_prior import Training
    from ranvier.recipes.train_prior import train_prior as run

    training = Training(size, scale_mixture, random_start, steps, batch_size, filter_rate, weight_rate, decay, seed)
    run(folder, out, training, device)
