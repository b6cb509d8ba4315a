"""Errors of onnxruntime's element-wise kernels, in units of the type's unit roundoff u.

Each is in addition to the rounding of the result. Where a kernel is an approximation, the comment
has the largest error that was measured, and a test requires at most half of the allowance.
"""

# The relative error of a root, a power or a quotient. The C library's pow is within 2 u, a cube is
# two products, and a float16 constant may have two roundings.
POWER_ROUNDOFFS = 4
# The relative error of exp, log, tan, atan, sinh and cosh: 4.4 u, for atan.
FUNCTION_ROUNDOFFS = 12
# The absolute error of sin, cos, softsign and exp(x) - 1 for x <= 0: 5.3 u, for cos in float64.
BOUNDED_FUNCTION_ROUNDOFFS = 16

# For each node of a decomposed x * gate(x), relative to |x| times the gate's magnitude: a rounding
# of its result and of each operand, or the five of a float16 cube. A relative error d of the
# gate's argument q changes the gate by at most |q gate'(q)| d < d / 2.
PATTERN_NODE_ROUNDOFFS = 3

# The optimiser fuses a GELU if each constant is within a relative 1e-5, plus 1e-8, of the one that
# it expects. For sqrt(2) it also expects 1.41421, which is 2.6e-6 further.
FUSED_CONSTANT_TOLERANCE = 1.5e-5
# A relative error d of the cubic coefficient changes GELU's tanh form by at most this times d:
# the maximum of sqrt(2 / pi) 0.044715 z^4 / (2 cosh(q(z))^2) is 0.0263, at z = 1.82.
GELU_TANH_SENSITIVITY = 0.03
