"""Rounding constants, kernel compilation and SIMD values."""
