"""Whole jobs, each behind one command. They need the `recipes` extra."""

from ranvier.runtime.extras import require

require("recipes", "rich", "matplotlib", "safetensors", "sklearn", "skimage", "scipy", "h5py")
