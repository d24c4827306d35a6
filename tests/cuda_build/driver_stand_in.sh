#!/usr/bin/env bash
# Usage: driver_stand_in.sh libmxnet.so OUTPUT
# Builds a libcuda in which each function that MXNet links to returns CUDA_ERROR_NO_DEVICE.
set -euo pipefail

nm --dynamic --undefined-only "$1" \
    | sed -nE 's/.* (cu[A-Z]\w*)$/int \1(void) { return 100; }/p' \
    | cc -shared -fPIC -x c - -o "$2"
