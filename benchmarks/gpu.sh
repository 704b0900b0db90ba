#!/usr/bin/env bash
# The GPU tests and benchmarks, with no downloads. The time limits add up to under 10 minutes.
#   benchmarks/gpu.sh [arguments of speed.py]   on a machine with a CUDA GPU
#   benchmarks/gpu.sh --rehearse                the same steps on any CPU, simulated and with tiny shapes
# If the machine lacks tyro or diffusers, bring along the directory that `make gpu-bundle` writes.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

if [ -d .gpu-bundle ]; then
    packages=$(mktemp -d)
    trap 'rm -rf "$packages"' EXIT
    for wheel in .gpu-bundle/*.whl; do
        "$python" -m zipfile --extract "$wheel" "$packages" || exit 1
    done
    PYTHONPATH="$PYTHONPATH:$packages"
fi

machine=real test_seconds=200 speed_seconds=385
if [ "${1:-}" = --rehearse ]; then
    machine=simulated-bfloat16 test_seconds=0 speed_seconds=0  # A CPU compiles slowly, so there is no limit.
    set -- --shape tiny --batch-size 2 --repeats 1 "${@:2}"
else
    "$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("There is no CUDA GPU.")' || exit 1
fi
"$python" -c 'import diffusers, pytest, tyro, xdist' || { echo "Bring the directory from: make gpu-bundle" >&2; exit 1; }

status=0
OMP_NUM_THREADS=1 timeout $test_seconds "$python" -m pytest -q --numprocesses auto --maxprocesses 8 tests/runtime/test_gpu.py tests/test_every_machine.py \
    tests/integrations/test_machines.py -k "test_gpu.py or $machine" || status=1
timeout $speed_seconds "$python" benchmarks/speed.py "$@" || status=1
exit $status
