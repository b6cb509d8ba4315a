"""Tolerances of the LP and MILP solvers, and the rounding of bounds rebuilt from their duals."""

# With m rows and n columns, each term of a dual bound passes through at most m + 1 roundings in a
# reduced cost, one product, n - 1 additions over the columns, and two final operations. The error
# is at most (m + n + 3) * 2^-53 of the terms' absolute sum. (m + n) times this value covers it.
DUAL_BOUND_ROUNDOFF = 2.0**-51

# A dual infeasibility of d in a column lowers the rebuilt bound by d times the column's range, so
# this affects only tightness. HiGHS's default is 1e-7, and its minimum is 1e-10.
LP_FEASIBILITY_TOLERANCE = 1e-9

# HiGHS drops matrix entries up to this magnitude. It is the minimum that HiGHS accepts.
HIGHS_SMALL_MATRIX_VALUE = 1e-12
