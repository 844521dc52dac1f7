# Scales each role of kubernetes.yaml with KEDA, to its query's value over its threshold. See docs/operations.md.
# Every front end reports the whole server, hence each `max`.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: disagg-prefill
spec:
  scaleTargetRef: {name: disagg-prefill}
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    # Prompt tokens a second that no cache had. Set it to 70% of what one worker computes.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: max(rate(disagg_prompt_tokens_total[2m]) - rate(disagg_cached_tokens_total[2m]))
        threshold: "20000"
    # Prompt tokens that wait, for each worker.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: max(disagg_waiting_tokens) + sum(max by (worker) (disagg_worker_backlog))
        threshold: "16384"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: disagg-decode
spec:
  scaleTargetRef: {name: disagg-decode}
  minReplicaCount: 2
  maxReplicaCount: 16
  triggers:
    # Streams for each worker. Set it to the batch that keeps your token gap.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: sum(max by (worker) (disagg_worker_running{role="decode"}))
        threshold: "64"
    # The share of a worker's pages that is in use.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: sum(max by (worker) (disagg_worker_pages_in_use{role="decode"}) / max by (worker) (disagg_worker_num_pages{role="decode"}))
        threshold: "0.7"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: disagg-frontend
spec:
  scaleTargetRef: {name: disagg-frontend}
  minReplicaCount: 2
  maxReplicaCount: 8
  triggers:
    # Tokens a second through each front end.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: max(rate(disagg_generated_tokens_total[2m]))
        threshold: "10000"
