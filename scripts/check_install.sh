#!/usr/bin/env bash
# Installs the committed tree from a wheel and from a git URL, each in a fresh environment outside the checkout,
# and uses it there as a newcomer would. Each environment takes about 6 GB while it lasts.
#
#   scripts/check_install.sh python3.10 python3.12
set -euo pipefail
repo="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
export OMP_NUM_THREADS=1 WANDB_MODE=disabled
git clone -q "$repo" "$work/source"

check() {
  local python="$1" kind="$2" home="$work/check"
  rm -rf "$home" && mkdir "$home" && cd "$home"
  "$python" -m venv env
  if [ "$kind" = wheel ]; then
    env/bin/pip wheel -q --no-deps -w . "$work/source"
    env/bin/pip install -q --no-compile ./ding_ext-*.whl
  else
    env/bin/pip install -q --no-compile "git+file://$work/source"
  fi
  env/bin/ding-ext collect Pendulum-v1 runs/pendulum.hdf5 --episodes 10
  env/bin/ding-ext train --data runs/pendulum.hdf5 --policy iql --steps 50 --set offline.fqe_steps=50 --out run
  env/bin/ding-ext report run
  env/bin/ding-ext export run policy.pt2
  cp "$work/source/dizoo_examples/pendulum_distributed.py" entry.py
  STEPS=20 env/bin/ditask --package . --main entry.main --parallel-workers 3 --topology star --protocol ipc 2>&1 |
    grep "The final weights return"
  env/bin/python -c "from ding_ext.training.speed import native; assert native.library()"
  test -f env/lib/*/site-packages/ding_ext/py.typed
  find env/lib/*/site-packages/ding_ext-*.dist-info -name LICENSE | grep -q .
  echo "PASSED: $("$python" --version), from $kind"
}

for python in "${@:-python3}"; do
  check "$python" wheel
  check "$python" git
done
