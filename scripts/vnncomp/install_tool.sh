#!/bin/sh
# install_tool.sh v1
set -eu
here=$(dirname "$0")
"$here/../with-env" "$here/prepare_instance.sh" "$@"
