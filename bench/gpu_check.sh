#!/usr/bin/env bash
# Usage: bench/gpu_check.sh RESULTS_FOLDER
#
# Builds, tests, sanitizes and benchmarks on a GPU, without the network and in under eight minutes.
# Needs nvcc, compute-sanitizer, a CUDA build of PyTorch, setuptools, CMake, Ninja, pybind11, SciPy,
# pytest and Hypothesis. Every stage runs whatever became of those before it.
set -u
mkdir -p "${1:?usage: bench/gpu_check.sh RESULTS_FOLDER}" || exit
results=$(cd "$1" && pwd)
cd "$(dirname "$0")/.." || exit
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python=${PYTHON:-$(command -v python || command -v python3)}
export PYTHONPATH=$site PYTHONSAFEPATH=1 PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
: >"$results/summary.txt"

# Usage: stage NAME SECONDS COMMAND...
stage() {
  local name=$1 limit=$2 start=$SECONDS verdict=passed
  shift 2
  timeout --kill-after=3 "$limit" "$@" >"$results/$name.log" 2>&1 || verdict="FAILED ($?)"
  echo "$name: $verdict in $((SECONDS - start)) s" | tee -a "$results/summary.txt"
  tail -n 15 "$results/$name.log"
}

SPARSE_LINEAR_CUDA=1 stage build 110 \
  "$python" setup.py build --build-base "$site/build" --build-lib "$site" egg_info --egg-base "$site"
stage device 25 bash -c "'$python' -m sparse_linear | tee /dev/stderr | grep -q '^CUDA kernels *in use'"

tests=("$python" -m pytest -q --tb=short -p no:cacheprovider)
on_gpu=(-k "cuda and not emulator")
stage tests 130 "${tests[@]}" "${on_gpu[@]}" tests/test_{kernels,properties,inputs,addmm,gradients}.py \
  tests/test_cuda_{kernels,streams}.py &

# Without PyTorch's cache every tensor is its own allocation, whose bounds memcheck can see.
sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode=1)
small_cases=("${tests[@]}" tests/test_cuda_kernels.py -k "not emulator and (forward or bad)")
stage memcheck 130 "${sanitizer[@]}" --tool=memcheck --report-api-errors=no "${small_cases[@]}" &
stage racecheck 130 "${sanitizer[@]}" --tool=racecheck --kernel-name kns=sl4cuda "${small_cases[@]}" &
wait

PYTHONSAFEPATH='' stage throughput 190 "$python" bench/throughput.py --device=cuda --rows=16384 \
  --batches=2 --seconds=0.3 --json="$results/throughput.json"

cat "$results/summary.txt"
! grep -q FAILED "$results/summary.txt"
