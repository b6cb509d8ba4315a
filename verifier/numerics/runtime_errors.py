"""Constants of the model of onnxruntime's rounding errors. u is a type's unit roundoff."""

import platform

from verifier.numerics.rounding import HALF, SINGLE

# The roundings of a term besides those of its sum: one each for the input and the result, and four
# for a weight that is folded with a scale, such as w * scale / sqrt(variance + epsilon).
STORED_ROUNDINGS = 6
# The scales and shifts folded into a product that STORED_ROUNDINGS covers, at one rounding each.
COVERED_FOLDS = 3
# An addition may be fused into the sum before it, and then shares that sum's roundings. Add has two
# terms, and a row of up to this many is treated likewise.
MAX_FUSED_LENGTH = 8
# onnxruntime sums float16 in float32 on x86-64. On Arm it has kernels that sum in float16.
MAX_SUM_ROUNDOFF = SINGLE if platform.machine().lower() in ("x86_64", "amd64") else HALF

# An error bound takes a few float64 operations, with a relative error near 2^-50. This factor also
# covers a float64 operation of the model beside a cast to a coarser type, as 2^-53 < 2^-20 2^-24.
GAMMA_FACTOR = 1 + 2.0**-20
# The same allowance for operand_rate * max |v|, which has two float64 roundings.
OPERAND_ERROR_FACTOR = 1 + 2.0**-40

# The absolute error of a smooth activation, in units of max(u, SINGLE). onnxruntime evaluates
# sigmoid and tanh by rational approximations, in float32 or finer. Their measured error is 3 units,
# and a test requires at most half of this value.
ACTIVATION_ROUNDOFFS = 16
# The relative error of a Softmax's output, in units of max(u, SINGLE), without one unit for each
# term of its sum. Where exp does not underflow, |z - max z| < 104, so the subtraction changes the
# numerator and the denominator by 104 units each. The rest covers exp and the division.
SOFTMAX_ROUNDOFFS = 400

# The factor scale / sqrt(variance + epsilon) has the four roundings that STORED_ROUNDINGS counts.
NORMALISATION_ROUNDINGS = 4
# Where that factor's error is larger, it is measured, and multiplied by 1 + 16 HALF for the
# roundings of the row that uses it.
NORMALISATION_ERROR_FACTOR = 1 + 2.0**-7

# MatMulNBits rounds each activation to a multiple of max |v| / 127, so by half of that step. The
# factor 1 + 2^-8 covers the float32 roundings of the step and of the division by it.
QUANTISED_ACTIVATION_DIVISOR = 2 * 127
QUANTISED_ACTIVATION_FACTOR = 1 + 2.0**-8
# It sums the stored weights and the zero points separately, each of at most 256 steps.
QUANTISED_SUM_STEPS = 2 * 256
# 127 / max |v| overflows below 4e-37. The error of an activation is then at most a few times that.
QUANTISED_UNDERFLOW = 1e-35
