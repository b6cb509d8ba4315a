#!/bin/sh
# run_instance.sh v1 CATEGORY ONNX VNNLIB RESULT_FILE TIMEOUT
here=$(dirname "$0")
exec "${VESPER_PYTHON:-$here/../../.venv/bin/python}" "$here/run_instance.py" "$@"
