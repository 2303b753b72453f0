#!/usr/bin/env bash
# Usage: bench/gpu_check.sh RESULTS_FOLDER [OPTION ...]. See docs/installing.md, or pass --help.
export PYTHONPATH=$(cd "$(dirname "$0")" && pwd)${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-$(command -v python || command -v python3)}" -u "$(dirname "$0")/gpu/check.py" "$@"
