"""Two Ray nodes on loopback. It prints their address, removes the second node on a line of input, and ends on EOF."""

import sys

from ray.cluster_utils import Cluster

options = {"num_cpus": 1, "num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
cluster = Cluster(initialize_head=True, head_node_args=options | {"include_dashboard": False, "_system_config": config})
node = cluster.add_node(**options)
print("address", cluster.address, flush=True)
if sys.stdin.readline():
    cluster.remove_node(node, allow_graceful=False)
    sys.stdin.read()
cluster.shutdown()
