"""A Ray cluster of two nodes. It prints its address, and ends when its input does.

Run it in a network namespace, with ENVIRONMENT. By default Ray finds its own address by routing to a public
one, and its API server asks cloud metadata addresses where it runs.
"""

import sys

ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def main():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
