#!/usr/bin/env bash
# Tests and times vargen on an NVIDIA card, and leaves one report. See docs/gpu.md, or --help.
# It needs no install and no network. PYTHON names the interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-python3}" "$root/scripts/check_gpu.py" "$@"
