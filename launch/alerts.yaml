# Prometheus's alerting rules for one server. See docs/operations.md.
# Every front end reports the whole server, hence each `max`.
groups:
  - name: disagg
    rules:
      - alert: DisaggRequestsFail
        expr: |
          sum(max by (frontend, handler, method, code) (rate(http_requests_total{frontend!="", status="5xx"}[5m])))
            > 0.01 * sum(max by (frontend, handler, method, code) (rate(http_requests_total{frontend!=""}[5m])))
        for: 2m
        annotations: {summary: "Over 1% of requests fail. The front ends' logs give each reason."}
      - alert: DisaggIsFull
        expr: max(rate(http_requests_total{frontend!="", code="429"}[5m])) > 0
        for: 10m
        annotations: {summary: "Requests are refused for lack of room."}
      - alert: DisaggRouterIsDown
        expr: disagg_router_up == 0
        for: 1m
        annotations: {summary: "{{ $labels.instance }} cannot reach the router."}
      - alert: DisaggHandoffsFail
        expr: max(rate(disagg_handoff_failures_total[5m])) > 0
        for: 10m
        annotations: {summary: "Hand-offs fail, so their prompts are computed twice."}
      - alert: DisaggRolloutIsUnfinished
        expr: max(disagg_worker_outdated) == 1
        for: 1h
        annotations: {summary: "Some workers still have outdated weights. `disagg status` lists them."}
