import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, ImageOps
from skimage import data

from ranvier.potential.prior import SHIPPED, PatchPrior
from ranvier.recipes import denoise, train_prior
from ranvier.recipes.files import load_tensors, save_tensors
from tests.potential.test_prior import mean_psnr_on_unseen_photographs

pyvips = pytest.importorskip("pyvips")

CLEAN = data.coffee()[100:148, 200:260] / 255 * 0.7 + 0.15
NOISY = (CLEAN + 0.06 * np.random.default_rng(0).standard_normal(CLEAN.shape)).clip(0, 1)
BYTES = (255 * NOISY).round().astype(np.uint8)
ALPHA = np.random.default_rng(1).integers(256, size=(*CLEAN.shape[:2], 1), dtype=np.uint8)


def decoded(path):
    return tifffile.imread(path) if path.endswith(".tif") else pyvips.Image.new_from_buffer(contents(path), "").numpy()


def contents(path):
    with open(path, "rb") as file:
        return file.read()


@pytest.mark.parametrize(
    ("suffix", "dtype", "colours", "alpha"),
    [
        *[(".png", dtype, colours, alpha) for dtype in (np.uint8, np.uint16) for colours in (1, 3) for alpha in (0, 1)],
        *[(".tif", dtype, colours, 0) for dtype in (np.uint16, np.float32) for colours in (1, 3)],
        (".tif", np.uint8, 3, 1),
    ],
)
def test_size_depth_and_channels_come_back(ranvier_command, suffix, dtype, colours, alpha):
    full = 1 if dtype == np.float32 else np.iinfo(dtype).max
    pixels = (full * np.dstack([NOISY[..., :colours], ALPHA[..., :alpha] / 255])).astype(dtype)
    if suffix == ".tif":
        extras = ["unassalpha"] * alpha
        tifffile.imwrite("in.tif", pixels.squeeze(), photometric="rgb" if colours == 3 else None, extrasamples=extras)
    else:
        meaning = {(1, 255): "b-w", (3, 255): "srgb", (1, 65535): "grey16", (3, 65535): "rgb16"}[colours, full]
        pyvips.Image.new_from_array(pixels, interpretation=meaning).write_to_file("in.png")
    assert ranvier_command("denoise", f"in{suffix}", "-o", f"out{suffix}") == 0
    result = np.atleast_3d(decoded(f"out{suffix}"))
    assert (result.shape, result.dtype) == (pixels.shape, dtype)
    assert np.array_equal(result[..., colours:], pixels[..., colours:])
    assert (result[..., :colours] / full - CLEAN[..., :colours]).std() < 0.035
    assert full == 255 or len(np.unique(result[..., 0])) > 256


def test_one_picture_saved_in_different_ways_gives_one_result(ranvier_command):
    grey = Image.fromarray(BYTES[..., 0])
    grey.save("plain.png")
    grey.convert("RGB").save("as rgb [1].png")
    grey.convert("P").save("palette.png")
    grey.save("named wrongly.jpg", format="PNG")
    tifffile.imwrite("twelve bits.tif", BYTES[..., 0].astype(np.uint16) * 16 + 1000)
    results = []
    for name in ("plain.png", "as rgb [1].png", "palette.png", "named wrongly.jpg"):
        assert ranvier_command("denoise", name, "-o", "new/out.png", "--sigma", "0.06", "--force") == 0
        results.append(np.atleast_3d(decoded("new/out.png")))
    assert all((result == results[0]).all() for result in results)
    assert ranvier_command("denoise", "twelve bits.tif", "-o", "out.tif") == 0
    assert np.abs((decoded("out.tif") - 1000.0) / 16 - results[0][..., 0]).mean() < 1


@pytest.mark.parametrize("contrast", [1, 0.05])
def test_the_result_does_not_depend_on_contrast(contrast):
    clean = contrast * data.coffee()[100:260, 200:360].astype(np.float32) / 255
    clean[0, 0] = 1  # one highlight, so that the range in use says nothing
    sigma = 0.05 * contrast
    noisy = clean + sigma * np.random.default_rng(0).standard_normal(clean.shape, dtype=np.float32)
    result, level = denoise.denoise_pixels(noisy, 1.0, PatchPrior.pretrained())
    assert level == pytest.approx(sigma, rel=0.05)
    assert (result - clean).std() < 0.45 * sigma


@pytest.mark.parametrize("pixels", [np.full((9, 12, 3), 77, np.uint8), BYTES[:7, :7]], ids=["flat", "one patch"])
def test_images_with_next_to_nothing_in_them(pixels):
    result, level = denoise.denoise_pixels(pixels, 255.0, PatchPrior.pretrained())
    assert np.abs(result - pixels.astype(float)).max() <= 4 * 255 * level


def test_a_palette_with_transparency_keeps_its_alpha(ranvier_command):
    Image.fromarray(BYTES).quantize(200).save("in.png", transparency=3)
    assert ranvier_command("denoise", "in.png", "-o", "out.png") == 0
    before, after = np.asarray(Image.open("in.png").convert("RGBA")), np.asarray(Image.open("out.png"))
    assert np.array_equal(before[..., 3], after[..., 3]) and not before[..., 3].all()


@pytest.mark.parametrize("out", ["out.jpg", "out.png", "out.tif", "out.webp"])
def test_orientation_and_profile(ranvier_command, out):
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x0112] = 6
    Image.fromarray(BYTES).save("in.JPG", exif=exif, icc_profile=profile, quality=98, subsampling=0)
    assert ranvier_command("denoise", "in.JPG", "-o", out) == 0
    with Image.open(out) as result:
        assert result.info["icc_profile"] == profile
        assert (np.asarray(ImageOps.exif_transpose(result)) / 255 - np.rot90(CLEAN, -1)).std() < 0.035


@pytest.mark.parametrize("options", [["--local"], ["--steps", "40"]], ids=str)
def test_other_methods(ranvier_command, options):
    Image.fromarray(BYTES[:24, :24, 0]).save("in.png")
    assert ranvier_command("denoise", "in.png", "-o", "out.png", *options) == 0
    assert (decoded("out.png") / 255 - CLEAN[:24, :24, 0]).std() < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.png -o out.png", "no such file"),
        ("text.png -o out.png", "cannot read text.png as an image"),
        ("cut.png -o out.png", "cannot read cut.png as an image"),
        ("cut.jpg -o out.png", "cannot read cut.jpg as an image"),
        ("pages.tif -o out.tif", "2 pages"),
        ("nan.tif -o out.tif", "NaN"),
        ("tiny.png -o out.png", "smaller than"),
        ("in.png -o in.png --force", "never overwritten"),
        ("in.png -o link.png --force", "never overwritten"),
        ("in.png -o tiny.png", "--force"),
        ("in.png -o out.jpg", "cannot hold"),
        ("in.png -o out.xyz", "format"),
        ("in.png -o out.png --sigma 25", "25 of 255 levels is 0.098"),
        ("in.png -o out.png --sigma nan", "--sigma"),
        ("in.png -o out.png --prior text.png", "safetensors"),
        ("in.png -o out.png --prior damaged.safetensors", "damaged"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(ranvier_command, tmp_path, arguments, message):
    Image.fromarray(np.dstack([BYTES, ALPHA])).save("in.png")
    Image.fromarray(BYTES[:5]).save("tiny.png")
    Image.fromarray(BYTES).save("cut.jpg", quality=98)
    (tmp_path / "text.png").write_text("not a picture")
    (tmp_path / "cut.png").write_bytes(contents("in.png")[:4000])
    (tmp_path / "cut.jpg").write_bytes(contents("cut.jpg")[:2000])
    (tmp_path / "link.png").symlink_to("in.png")
    tifffile.imwrite("pages.tif", np.stack([BYTES[..., 0]] * 2))
    tifffile.imwrite("nan.tif", np.full((9, 9), np.nan, np.float32))
    kind = {"kind": denoise.PRIOR_KIND, "version": 1}
    tensors = load_tensors(SHIPPED, **kind)[0]
    save_tensors(tmp_path / "damaged.safetensors", tensors | {"weights": -tensors["weights"]}, settings={}, **kind)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    error = ranvier_command("denoise", *arguments.split())
    assert message in error and "\n" not in error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_prior_trained_on_a_folder_denoises(ranvier_command, tmp_path):
    (tmp_path / "pictures" / "more").mkdir(parents=True)
    assert "holds no pictures" in ranvier_command("train-prior", "pictures")
    Image.fromarray(data.chelsea()).save("pictures/cat.JPG")
    tifffile.imwrite("pictures/more/bricks.tif", data.brick().astype(np.uint16) * 257)
    (tmp_path / "pictures" / "._cat.JPG").write_text("left by a file manager")
    (tmp_path / "pictures" / "notes.txt").write_text("not a picture")
    assert ranvier_command("train-prior", "pictures", "--out", "run", "--size", "4", "--steps", "150") == 0
    assert "already holds" in ranvier_command("train-prior", "--out", "run")
    assert Image.open("run/prior.png").width > 500
    Image.fromarray(BYTES).save("in.png")
    assert (
        ranvier_command("denoise", "in.png", "-o", "out.png", "--prior", "run/prior.safetensors", "--sigma", "0.06")
        == 0
    )
    assert (decoded("out.png") / 255 - CLEAN).std() < 0.035


@pytest.mark.slow
def test_the_papers_model_reaches_its_mark():
    training = train_prior.Training(scale_mixture=False, random_start=True, steps=4000, filter_rate=5e-2, decay=False)
    prior, _ = train_prior.fit(train_prior.draw_patches(train_prior.default_pictures(), 50_000, 7, 0), training)
    with torch.no_grad():
        assert mean_psnr_on_unseen_photographs(prior) >= 27.5
