"""Element-wise maths for the scans' kernels on both devices. A *number* is a tuple: (real,) or (real, imaginary)."""

from ranvier.runtime.maths import staged, xp

# Set by each launch: whether the work is in float64, and whether its inputs and results have only 16 bits.
WIDE = COARSE = False

LOG2_E = 1.4426950408889634


@staged
def add(left, right):
    if len(left) == 1:
        return (left[0] + right[0],)
    else:
        return (left[0] + right[0], left[1] + right[1])


@staged
def multiply(left, right):
    if len(left) == 1:
        return (left[0] * right[0],)
    else:
        return (left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0])


@staged
def conjugate(number):
    if len(number) == 1:
        return number
    else:
        return (number[0], -number[1])


@staged
def select(condition, number, other):
    if len(number) == 1:
        return (xp.where(condition, number[0], other[0]),)
    else:
        return (xp.where(condition, number[0], other[0]), xp.where(condition, number[1], other[1]))


@staged
def exp(x):
    """Cheaper on a GPU than `xp.exp`, which also handles subnormal results."""
    return xp.exp2(x * LOG2_E)


@staged
def exponential(number):
    size = exp(number[0])
    if len(number) == 1:
        return (size,)
    else:
        return (size * xp.cos(number[1]), size * xp.sin(number[1]))


@staged
def sigmoid(x):
    return 1.0 / (1.0 + exp(-x))


# A launch may put a faster one in its place.
SIGMOID = sigmoid


@staged
def softplus(x):
    """max(x, 0) + log1p(exp(-|x|)). Like PyTorch's, it is x itself above 20."""
    small = exp(-xp.abs(x))
    if WIDE:
        rounded = 1.0 + small
        ratio = xp.where(rounded == 1.0, 1.0, xp.log(rounded) / (rounded - 1.0))
        return xp.where(x > 20.0, x, xp.maximum(x, 0.0) + small * ratio)
    elif COARSE:
        # log1p(e) / e on [0, 1], within 1e-5.
        ratio = ((-0.0234436558 * small + 0.100139733) * small - 0.209079536) * small + 0.324849581
        return xp.maximum(x, 0.0) + small * ((ratio * small - 0.499314652) * small + 0.999990592)
    else:
        # The same within 4e-8.
        ratio = ((0.00512610212 * small - 0.0290740646) * small + 0.0775160866) * small - 0.136022476
        ratio = ((ratio * small + 0.190768807) * small - 0.24835399) * small + 0.333181217
        ratio = (ratio * small - 0.49999445) * small + 0.999999966
        return xp.maximum(x, 0.0) + small * ratio


@staged
def softplus_slope(x):
    if WIDE:
        return xp.where(x > 20.0, 1.0, SIGMOID(x))
    else:
        return SIGMOID(x)


@staged
def silu(x):
    return x * SIGMOID(x)


@staged
def silu_slope(x):
    share = SIGMOID(x)
    return share * (1.0 + x * (1.0 - share))
