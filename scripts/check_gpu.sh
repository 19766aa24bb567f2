#!/usr/bin/env bash
# Run the GPU tests and the benchmark from this checkout. Needs no network and no installation.
#
#   scripts/check_gpu.sh [OPTION]... [-- OPTIONS FOR keepsight bench]
#     --runtime NAME   cuda (the default), or tensorrt, whose first run also builds its engines
#     --sequences DIR  five or more labelled sequences, for the AUC check against fp32
#     --wheels DIR     packages that this Python lacks; they go into a temporary folder
#     --only PART      tests or bench
#     --out DIR        for tests.log, bench.log and bench.json (results/gpu)
set -uo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3} runtime=cuda wheels='' only='' out=results/gpu

usage() {
    sed -n '4,9s/^# *//p' "$0" >&2
    exit 2
}
while (($#)) && [[ $1 != -- ]]; do
    case $1=${2-} in
    --runtime=cuda | --runtime=tensorrt) runtime=$2 ;;
    --sequences=?*) GPU_TEST_SEQUENCES=$(realpath -e "$2") && export GPU_TEST_SEQUENCES || exit ;;
    --wheels=?*) wheels=$2 ;;
    --only=tests | --only=bench) only=$2 ;;
    --out=?*) out=$2 ;;
    *) usage ;;
    esac
    shift 2
done
bench=("${@:2}")
((${#bench[@]})) || bench=(--model tact-18 --model tact-50 --seconds 45)

export PYTHONUNBUFFERED=1 PYTHONPATH=$repository${PYTHONPATH:+:$PYTHONPATH}
if [[ $wheels ]]; then
    site=$(mktemp -d)
    trap 'rm -rf "$site"' EXIT
    "$python" -m pip install -q --no-index --no-deps --target "$site" "$wheels"/*.whl || exit
    PYTHONPATH=$site:$PYTHONPATH
fi

# Otherwise a host with no GPU would skip every test, and pass.
"$python" - "$runtime" <<'PYTHON' || exit
import sys

from keepsight.errors import KeepsightError
from keepsight.runtime.backends import find_backends
from keepsight.settings import Settings

try:
    [backend] = find_backends(Settings(runtime=sys.argv[1]))
except KeepsightError as error:
    sys.exit(f"error: {error}")
print(f"{backend.runtime} ({backend.version}) on {backend.device}")
PYTHON

mkdir -p "$out" || exit
status=0
if [[ $only != bench ]]; then
    [[ $runtime == cuda ]] && other=tensorrt || other=cuda
    # A warning from another release of PyTorch should be seen, but should not end the run.
    "$python" -m pytest "$repository/tests/gpu" -m gpu -k "not $other" -W default -rfEsP \
        --tb=short --show-capture=stdout --durations=5 2>&1 | tee "$out/tests.log" || status=1
fi
if [[ $only != tests ]]; then
    { "$python" -m keepsight bench --runtime "$runtime" --json "${bench[@]}" >"$out/bench.json"; } \
        2>&1 | tee "$out/bench.log" || status=1
fi
exit $status
