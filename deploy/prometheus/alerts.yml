# Each alert has a section of its name in docs/runbook.md.
groups:
  - name: persist3-health
    rules:
      - alert: Persist3Down
        expr: up{job="persist3"} == 0 or absent(up{job="persist3"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica does not answer scrapes.

      - alert: Persist3NotReady
        expr: persist3_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A replica is running but cannot check requests.

      - alert: Persist3StoreDown
        expr: persist3_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A replica cannot reach its store or cannot write to it.

      - alert: Persist3StoreLostData
        expr: sum(increase(persist3_store_losses_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Redis has lost data, and the proxy could put back only some of it.

      - alert: Persist3DependencyFailing
        expr: |
          sum by (dependency) (rate(persist3_dependency_failures_total[5m]))
            / scalar(sum(rate(persist3_decisions_total[5m]))) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.dependency }} fails on more than 1% of requests."

      - alert: Persist3ServingUnchecked
        expr: sum(increase(persist3_decisions_total{decision="unchecked", mode="enforce"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Replies went out although a check could not run.

      - alert: Persist3SlowChecks
        expr: |
          histogram_quantile(0.99, sum by (stage, le) (
            rate(persist3_stage_seconds_bucket{stage=~"store|detector"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.stage }} stage takes over 250 ms on 1% of requests."

      - alert: Persist3BundlesDiffer
        expr: count by (model) (count by (model, bundle) (persist3_bundle_info)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Replicas judge {{ $labels.model }} with different bundles."

      - alert: Persist3BundleUnusable
        expr: sum(increase(persist3_dependency_failures_total{dependency="bundle"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The active bundle is damaged, or does not match the model.

      - alert: Persist3BundleWaiting
        expr: max by (model) (persist3_bundle_waiting) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The new bundle for {{ $labels.model }} has not been taught the enrolled prompts."

  - name: persist3-detection
    rules:
      - alert: Persist3StreamEscalated
        expr: |
          sum by (reason) (increase(persist3_alarms_total{reason!~"campaign|operator"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: "A stream was escalated ({{ $labels.reason }}) and waits for review."

      - alert: Persist3Campaign
        expr: sum(increase(persist3_alarms_total{reason="campaign"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Many callers send one new, harmful kind of prompt.

      # The floors keep a calibrated rate of zero, or a handful of events, from firing these.
      - alert: Persist3AlarmsAboveCalibration
        expr: |
          (sum(increase(persist3_alarms_total{reason=~"unseen|known"}[6h])) >= 10)
            / sum(increase(persist3_prompts_total[6h]))
            * max(persist3_calibrated{figure="stream_length"})
          > 3 * clamp_min(max(persist3_calibrated{figure="honest_streams_escalated"}), 0.005)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Streams alarm over three times as often as honest ones did in calibration.

      - alert: Persist3BlocksAboveCalibration
        expr: |
          (sum(increase(persist3_refusals_total{cause="guard"}[1h])) >= 50)
            / sum(increase(persist3_stage_seconds_count{stage="guards"}[1h]))
          > 3 * clamp_min(max(persist3_calibrated{figure="honest_prompts_blocked"}), 0.005)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Guards refuse over three times the share of honest prompts seen in calibration.
