"""Unit roundoffs, and the allowances for the rounding of Vesper's own float64 arithmetic.

A float64 operation is off by at most u = 2^-53 of its result, or by 2^-1022 if it underflows.
A sum of n terms is therefore off by about n u of the sum of their magnitudes.
"""

HALF, SINGLE, DOUBLE = 2.0**-11, 2.0**-24, 2.0**-53  # unit roundoffs

# The relative error allowed for each term of a sum: 8 u. A term takes at most four roundings (a
# weight such as 1 / c, a midpoint, the product and the addition), and the rest covers the rounding
# of the allowance itself.
TERM_ERROR = 2.0**-50
# The relative error of a whole formula whose terms are not counted: n u for n up to 9 million.
# A row has at most a few million entries, as a network has at most 2^24 variables.
FORMULA_ERROR = 1e-9
# The relative error of a linear form over a box of at most 256 inputs: 2 n u, for n = 256.
BOX_FORM_ERROR = 2.0**-44
# The relative error of a ReLU's chord, u / (u - l), and of its intercept: 32 u, for 4 roundings.
CHORD_ERROR = 2.0**-48
# The absolute error of a multi-neuron hull's vertices and limits, where each z has a range of 1.
# A vertex is a sum of 3 limits (100 u), rounded to 12 decimals (5e-13). A facet multiplies its 4
# coordinates by at most 10, or by 3 for the lifted one, so its limit is off by less than 2e-11.
HULL_ERROR = 1e-9
# The absolute error of the terms in a MILP cut that FORMULA_ERROR does not count: a few roundings
# of a limit or of a scaled coefficient. That is 8 u of their magnitude, for magnitudes up to 1e7.
# A MILP solver is trusted only on a model whose coefficients and bounds are at most 1e5.
MILP_CUT_ERROR = 1e-8
# The margin up to which the attack proposes a point, relative to the atoms' constants. Its float32
# evaluation is off by about sqrt(n) 2^-24, which is this for n = 28,000 terms. No proof uses it.
CANDIDATE_TOLERANCE = 1e-5
# The search handles values up to this magnitude. Beyond it, a query is undecided.
MAX_MAGNITUDE = 1e100
# The absolute error allowed for each row. A coefficient that underflows is off by 2^-1022, it
# multiplies at most MAX_MAGNITUDE, and a network has fewer than 1e9 of them: 2e-199 in all.
UNDERFLOW_ERROR = 1e-198
# A float32 operation that underflows is off by at most this, even if it is flushed to zero.
SINGLE_UNDERFLOW = 2.0**-126
# A dual bound adds at most 64 terms in float32, in any order, before it moves their sum to float64.
# The other 16 roundings cover each term's own operations, and the float64 sums.
FLOAT32_SUMMED_TERMS = 64 + 16
# The allowance is itself such a sum, of non-negative terms: 1 / (1 - 80 SINGLE) is less than this.
FLOAT32_ALLOWANCE_FACTOR = 1.001
# Beyond this allowance, a float32 sum may have overflowed.
MAX_FLOAT32_ALLOWANCE = 1e25
# The error of a nonlinear operator's function, relative to 1 + |f|: thousands of times that of the
# C library. It also covers an error of 1e-15 in a derivative, over the distance of 1,000 within
# which any function of the table becomes linear, and an inflection that is misplaced by 1e-9.
EVALUATION_ERROR = 1e-12
# GELU_TANH stands for any function within this distance of it. An exporter rounds its constants to
# float32, which changes the ratio of its coefficients by up to 2e-7, and so the function by 6e-9.
GELU_TANH_TOLERANCE = 1e-8
