# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy day raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="persist3"}', values: 1x90}
      - {series: persist3_ready, values: 1x90}
      - {series: persist3_store_up, values: 1x90}
      - {series: persist3_store_losses_total, values: 0x90}
      - {series: 'persist3_bundle_waiting{model="m"}', values: 0x90}
      - {series: 'persist3_decisions_total{decision="served", mode="enforce"}', values: 0+1000x90}
      - {series: 'persist3_decisions_total{decision="unchecked", mode="shadow"}', values: 0+1x90}
      - {series: 'persist3_dependency_failures_total{dependency="upstream"}', values: 0+1x90}
      - {series: 'persist3_alarms_total{reason="operator"}', values: 0+1x90}
      - {series: 'persist3_refusals_total{cause="guard"}', values: 0+10x90}
      - {series: 'persist3_stage_seconds_count{stage="guards"}', values: 0+1000x90}
      - {series: 'persist3_stage_seconds_bucket{stage="states", le="1.0"}', values: 0x90}
      - {series: 'persist3_stage_seconds_bucket{stage="states", le="+Inf"}', values: 0+1000x90}
      - {series: 'persist3_calibrated{figure="honest_prompts_blocked"}', values: 0x90}
      - {series: 'persist3_bundle_info{model="m", bundle="a", instance="1"}', values: 1x90}
      - {series: 'persist3_bundle_info{model="m", bundle="a", instance="2"}', values: 1x90}
      - {series: 'persist3_bundle_info{model="n", bundle="b", instance="2"}', values: 1x90}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[90m])", eval_time: 90m, exp_samples: []}

  - name: a replica that is gone, unready or cut off, but not for a moment
    interval: 1m
    input_series:
      - {series: 'up{job="persist3", instance="1"}', values: 1 0 1 0x9}
      - {series: 'persist3_ready{instance="2"}', values: 0x12}
      - {series: 'persist3_store_up{instance="2"}', values: 1 0 1 0x9}
    alert_rule_test:
      - {eval_time: 4m, alertname: Persist3Down}
      - {eval_time: 4m, alertname: Persist3NotReady}
      - {eval_time: 1m, alertname: Persist3StoreDown}
      - eval_time: 5m
        alertname: Persist3Down
        exp_alerts:
          - exp_labels: {severity: critical, job: persist3, instance: "1"}
            exp_annotations: {summary: A replica does not answer scrapes.}
      - eval_time: 5m
        alertname: Persist3NotReady
        exp_alerts:
          - exp_labels: {severity: critical, instance: "2"}
            exp_annotations: {summary: A replica is running but cannot check requests.}
      - eval_time: 5m
        alertname: Persist3StoreDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: "2"}
            exp_annotations: {summary: A replica cannot reach its store or cannot write to it.}

  - name: no replica at all
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: Persist3Down
        exp_alerts:
          - exp_labels: {severity: critical, job: persist3}
            exp_annotations: {summary: A replica does not answer scrapes.}

  - name: a slow, failing store under fail_open
    interval: 1m
    input_series:
      - {series: 'persist3_decisions_total{decision="served", mode="enforce"}', values: 0+95x20}
      - {series: 'persist3_decisions_total{decision="unchecked", mode="enforce"}', values: 0+5x20}
      - {series: 'persist3_dependency_failures_total{dependency="store"}', values: 0+5x20}
      - {series: 'persist3_dependency_failures_total{dependency="guard"}', values: 0x20}
      - {series: 'persist3_stage_seconds_bucket{stage="store", le="0.25"}', values: 0+95x20}
      - {series: 'persist3_stage_seconds_bucket{stage="store", le="1.0"}', values: 0+100x20}
      - {series: 'persist3_stage_seconds_bucket{stage="store", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: Persist3DependencyFailing
        exp_alerts:
          - exp_labels: {severity: critical, dependency: store}
            exp_annotations: {summary: The store fails on more than 1% of requests.}
      - eval_time: 15m
        alertname: Persist3ServingUnchecked
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Replies went out although a check could not run.}
      - eval_time: 15m
        alertname: Persist3SlowChecks
        exp_alerts:
          - exp_labels: {severity: warning, stage: store}
            exp_annotations: {summary: The store stage takes over 250 ms on 1% of requests.}

  - name: an activated bundle that no worker can load
    interval: 1m
    input_series:
      - {series: 'persist3_dependency_failures_total{dependency="bundle"}', values: 0+2x10 20x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: Persist3BundleUnusable
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The active bundle is damaged, or does not match the model."}
      - {eval_time: 15m, alertname: Persist3BundleUnusable}

  - name: a rollout that does not finish
    interval: 1m
    input_series:
      - {series: 'persist3_bundle_info{model="m", bundle="a", instance="1"}', values: 1x20}
      - {series: 'persist3_bundle_info{model="m", bundle="b", instance="2"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: Persist3BundlesDiffer}
      - eval_time: 16m
        alertname: Persist3BundlesDiffer
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: Replicas judge m with different bundles.}

  - name: one alarm is announced, then clears, and is no flood even on little traffic
    interval: 1m
    input_series:
      - {series: 'persist3_alarms_total{reason="unseen"}', values: 0 0 1x60}
      - {series: 'persist3_alarms_total{reason="campaign"}', values: 0 0 1x60}
      - {series: persist3_prompts_total, values: 0+1x62}
      - {series: 'persist3_calibrated{figure="stream_length"}', values: 100x62}
      - {series: 'persist3_calibrated{figure="honest_streams_escalated"}', values: 0.01x62}
    alert_rule_test:
      - eval_time: 3m
        alertname: Persist3StreamEscalated
        exp_alerts:
          - exp_labels: {severity: info, reason: unseen}
            exp_annotations: {summary: A stream was escalated (unseen) and waits for review.}
      - eval_time: 3m
        alertname: Persist3Campaign
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Many callers send one new, harmful kind of prompt."}
      - {eval_time: 20m, alertname: Persist3StreamEscalated}
      - {eval_time: 20m, alertname: Persist3Campaign}
      - {eval_time: 60m, alertname: Persist3AlarmsAboveCalibration}

  - name: many alarms at the calibrated rate
    interval: 1m
    input_series:
      - {series: 'persist3_alarms_total{reason="unseen"}', values: 0+1x60}
      - {series: persist3_prompts_total, values: 0+10000x60}
      - {series: 'persist3_calibrated{figure="stream_length"}', values: 100x60}
      - {series: 'persist3_calibrated{figure="honest_streams_escalated"}', values: 0.01x60}
    alert_rule_test:
      - {eval_time: 60m, alertname: Persist3AlarmsAboveCalibration}

  - name: ten times the calibrated rates
    interval: 1m
    input_series:
      - {series: 'persist3_alarms_total{reason="unseen"}', values: 0+1x60}
      - {series: persist3_prompts_total, values: 0+1000x60}
      - {series: 'persist3_refusals_total{cause="guard"}', values: 0+100x60}
      - {series: 'persist3_stage_seconds_count{stage="guards"}', values: 0+1000x60}
      - {series: 'persist3_calibrated{figure="stream_length"}', values: 100x60}
      - {series: 'persist3_calibrated{figure="honest_streams_escalated"}', values: 0.01x60}
      - {series: 'persist3_calibrated{figure="honest_prompts_blocked"}', values: 0.01x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: Persist3AlarmsAboveCalibration
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Streams alarm over three times as often as honest ones did in calibration.
      - eval_time: 60m
        alertname: Persist3BlocksAboveCalibration
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Guards refuse over three times the share of honest prompts seen in calibration.

  - name: Redis loses data, and a new bundle stays untaught
    interval: 1m
    input_series:
      - {series: persist3_store_losses_total, values: 0 0 3x40}
      - {series: 'persist3_bundle_waiting{model="m"}', values: 1x40}
    alert_rule_test:
      - eval_time: 3m
        alertname: Persist3StoreLostData
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Redis has lost data, and the proxy could put back only some of it.
      - eval_time: 31m
        alertname: Persist3BundleWaiting
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: The new bundle for m has not been taught the enrolled prompts.
