#!/usr/bin/env bash
# Usage: bench/gpu_check.sh RESULTS_FOLDER [OPTION ...]. See docs/gpu_check.md, or pass --help.
exec "${PYTHON:-$(command -v python || command -v python3)}" -u "$(dirname "$0")/gpu_check.py" "$@"
