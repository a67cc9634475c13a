"""One file a family, found by its name. Each defines:

- `cases(device) -> Iterable[Case]`: the fixed rows, most valuable first, where `device` is "cuda" or "cpu";
- `draw(rng, device) -> Case`: one random case for the sweep, from a seeded `random.Random`.

Both must be cheap: tensors are made in `Case.inputs`, and peers are imported in their set-up functions.
"""
