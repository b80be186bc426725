#!/usr/bin/env bash
# Runs a launcher on two hosts: two network namespaces of this script's own, joined by a veth pair.
# Usage, as root, in an empty folder: two_hosts.sh torch|paddle [PYTHON]
# Exits 0 if both ranks matched the large batch, and 77 without the rights or the tools.
set -eu
backend=$1 python=${2:-python}
tests=$(cd "$(dirname "$0")/.." && pwd)
spaces=("accum-$$-0" "accum-$$-1")
addresses=(10.199.0.1 10.199.0.2)

command -v ip >/dev/null && ip netns add "${spaces[0]}" 2>/dev/null || exit 77
cleanup() {
  for space in "${spaces[@]}"; do
    ip netns pids "$space" 2>/dev/null | xargs -r kill -9 || true
    ip netns delete "$space" 2>/dev/null || true
  done
}
trap cleanup EXIT
ip netns add "${spaces[1]}"
ip link add wire netns "${spaces[0]}" type veth peer name wire netns "${spaces[1]}" || exit 77
for node in 0 1; do
  ip -n "${spaces[node]}" address add "${addresses[node]}/24" dev wire
  ip -n "${spaces[node]}" link set wire up
  ip -n "${spaces[node]}" link set lo up
done

export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=wire PYTHONPATH=$tests
scenarios=(ragged_batches_with_a_remainder uneven_shards different_heads)
pids=()
for node in 0 1; do
  if [ "$backend" = torch ]; then
    launcher=(-m torch.distributed.run --nnodes 2 --node_rank $node --nproc_per_node 1
              --master_addr "${addresses[0]}" --master_port 29500)
  else
    launcher=(-m paddle.distributed.launch --nnodes 2 --rank $node --nproc_per_node 1
              --master "${addresses[0]}:29500" --host "${addresses[node]}" --log_dir "log-$node")
  fi
  timeout 180 ip netns exec "${spaces[node]}" "$python" "${launcher[@]}" \
    "$tests/ranks/worker.py" "$backend" common "${scenarios[@]}" &
  pids+=($!)
done
for pid in "${pids[@]}"; do wait "$pid"; done
"$python" - "${scenarios[@]}" <<'CHECK'
import json, sys
for rank in (0, 1):
    results = json.load(open(f"results-{rank}.json"))
    assert results == dict.fromkeys(sys.argv[1:], "ok"), results
print("Both hosts match the large batch.")
CHECK
