#!/bin/sh
# prepare_instance.sh v1 CATEGORY ONNX VNNLIB
# Compiles the kernels if they are not cached. It does not look at the instance.
set -eu
[ "${1:-}" = v1 ] || { echo "error: the first argument must be v1" >&2; exit 1; }
exec "${VESPER_PYTHON:-$(dirname "$0")/../../.venv/bin/python}" \
    -c 'from verifier.api.warm_up import prepare_kernels; prepare_kernels()'
