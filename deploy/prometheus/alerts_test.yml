# promtool test rules deploy/prometheus/alerts_test.yml
rule_files:
  - alerts.yml
evaluation_interval: 10s

tests:
  - name: a controller that stops answering, but not one missed scrape or another program
    interval: 10s
    input_series:
      - {series: 'up{job="podsim", instance="dead"}', values: 1x2 0x6 1x3}
      - {series: 'up{job="podsim", instance="busy"}', values: 1x3 0 1x9}
      - {series: 'up{job="discovered", instance="found"}', values: 1x2 0x6 1x3}
      - {series: 'podsim_pod_info{job="discovered", instance="found"}', values: 1x2 stale}
      - {series: 'up{job="discovered", instance="database"}', values: 1x2 0x10}
    alert_rule_test:
      - {alertname: PodsimControllerDown, eval_time: 40s}
      - alertname: PodsimControllerDown
        eval_time: 50s
        exp_alerts:
          - exp_labels: {job: podsim, instance: dead, severity: critical}
            exp_annotations: {summary: The controller at dead does not answer.}
          - exp_labels: {job: discovered, instance: found, severity: critical}
            exp_annotations: {summary: The controller at found does not answer.}
      - {alertname: PodsimControllerMissing, eval_time: 90s}
      - {alertname: PodsimControllerDown, eval_time: 100s}

  - name: a target that vanishes beside one that stays
    interval: 10s
    input_series:
      - {series: 'up{job="discovered", instance="gone"}', values: 1x2 stale}
      - {series: 'podsim_pod_info{job="discovered", instance="gone"}', values: 1x2 stale}
      - {series: 'up{job="discovered", instance="here"}', values: 1x120}
      - {series: 'podsim_pod_info{job="discovered", instance="here"}', values: 1x120}
      - {series: 'up{job="discovered", instance="database"}', values: 1x2 stale}
    alert_rule_test:
      - {alertname: PodsimControllerMissing, eval_time: 50s}
      - alertname: PodsimControllerMissing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: discovered, instance: gone, severity: critical}
            exp_annotations: {summary: Prometheus has no target for the controller at gone.}
      - {alertname: PodsimControllerMissing, eval_time: 20m}

  - name: the only target vanishes, and is not forgotten
    interval: 10s
    input_series:
      - {series: 'up{job="podsim", instance="gone"}', values: 1x2 stale}
    alert_rule_test:
      - alertname: PodsimControllerMissing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: podsim, instance: gone, severity: critical}
            exp_annotations: {summary: Prometheus has no target for the controller at gone.}
      - alertname: PodsimControllerMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: podsim, severity: critical}
            exp_annotations: {summary: Prometheus has no target for any controller.}

  - name: a chip that is down, or was between two scrapes
    interval: 10s
    input_series:
      - {series: 'podsim_chip_up{chip="0"}', values: 1x2 0 1x30}
      - {series: 'podsim_chip_up{chip="1"}', values: 1x33}
      - {series: 'podsim_chip_replacements_total{chip="1"}', values: 0x2 1x30}
    alert_rule_test:
      - {alertname: PodsimChipDown, eval_time: 20s}
      - alertname: PodsimChipDown
        eval_time: 30s
        exp_alerts:
          - exp_labels: {chip: "0", severity: critical}
            exp_annotations: {summary: "Chip 0 is down, or was in the last 2 minutes."}
          - exp_labels: {chip: "1", severity: critical}
            exp_annotations: {summary: "Chip 1 is down, or was in the last 2 minutes."}
      - {alertname: PodsimChipDown, eval_time: 3m}

  - name: a slow link, until it is repaired
    interval: 10s
    input_series:
      - {series: 'podsim_link_health_ratio{chip="0", neighbour="1"}', values: 1 0.25 1}
    alert_rule_test:
      - alertname: PodsimLinkDegraded
        eval_time: 10s
        exp_alerts:
          - exp_labels: {chip: "0", neighbour: "1", severity: warning}
            exp_annotations: {summary: The link from chip 0 to 1 has 25% of its bandwidth.}
      - {alertname: PodsimLinkDegraded, eval_time: 20s}

  - name: HBM that stays nearly full
    interval: 10s
    input_series:
      - {series: 'podsim_chip_hbm_peak_ratio{chip="0"}', values: 0.95x3}
      - {series: 'podsim_chip_hbm_peak_ratio{chip="1"}', values: 0.89x2 0.95}
    alert_rule_test:
      - alertname: PodsimHbmNearlyFull
        eval_time: 30s
        exp_alerts:
          - exp_labels: {chip: "0", severity: warning}
            exp_annotations: {summary: Chip 0 peaks at 95% of its HBM.}

  - name: a stalled job, but not a slow one or one that has ended
    interval: 10s
    input_series:
      - {series: 'podsim_job_progress_timestamp_seconds{job_id="stuck"}', values: 0x20}
      - {series: 'podsim_job_running{job_id="stuck"}', values: 1x20}
      - {series: 'podsim_job_progress_timestamp_seconds{job_id="slow"}', values: 0x20}
      - {series: 'podsim_job_running{job_id="slow"}', values: 1x20}
      - {series: 'podsim_job_step_wall_seconds{job_id="slow"}', values: 100x20}
      - {series: 'podsim_job_progress_timestamp_seconds{job_id="ended"}', values: 0x20}
      - {series: 'podsim_job_running{job_id="ended"}', values: 0x20}
    alert_rule_test:
      - {alertname: PodsimJobStalled, eval_time: 2m}
      - alertname: PodsimJobStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job_id: stuck, severity: warning}
            exp_annotations: {summary: Job stuck has made no step for 3m 0s.}

  - name: a loss that is NaN or infinite, for five minutes after its step
    interval: 10s
    input_series:
      - {series: 'podsim_job_metric{job_id="a", key="loss"}', values: 2 NaN NaN}
      - {series: 'podsim_job_metric{job_id="a", key="train/Loss"}', values: 2 Inf Inf}
      - {series: 'podsim_job_metric{job_id="a", key="ratio"}', values: 2 NaN NaN}
      - {series: 'podsim_job_progress_timestamp_seconds{job_id="a"}', values: 0x40}
    alert_rule_test:
      - {alertname: PodsimLossNotFinite, eval_time: 0s}
      - alertname: PodsimLossNotFinite
        eval_time: 10s
        exp_alerts:
          - exp_labels: {job_id: a, key: loss, severity: critical}
            exp_annotations: {summary: The loss of job a is not finite.}
          - exp_labels: {job_id: a, key: train/Loss, severity: critical}
            exp_annotations: {summary: The train/Loss of job a is not finite.}
      - {alertname: PodsimLossNotFinite, eval_time: 5m}

  - name: recompiling again and again, but not once or twice
    interval: 10s
    input_series:
      - {series: podsim_recompilations_total, values: 0x5 2x5 2+2x5}
    alert_rule_test:
      - {alertname: PodsimRepeatedRecompilation, eval_time: 110s}
      - alertname: PodsimRepeatedRecompilation
        eval_time: 170s
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A script keeps compiling the same program. Pad its batches to a fixed shape.

  - name: two cubes break, and the second takes the last spare
    interval: 10s
    input_series:
      - {series: 'podsim_spare_cubes{instance="a"}', values: 2 1 0 2}
      - {series: 'podsim_broken_cubes{instance="a"}', values: 0 1 2 0}
      - {series: 'podsim_cube_info{instance="a", cube="1", state="broken"}', values: _ 1 1 stale}
      - {series: 'podsim_cube_info{instance="a", cube="0", state="in use"}', values: 1x3}
      - {series: 'podsim_spare_cubes{instance="never had any"}', values: 0x3}
      - {series: 'podsim_broken_cubes{instance="never had any"}', values: 0x3}
    alert_rule_test:
      - alertname: PodsimCubeBroken
        eval_time: 10s
        exp_alerts:
          - exp_labels: {instance: a, cube: "1", state: broken, severity: warning}
            exp_annotations: {summary: Cube 1 waits for repair.}
      - {alertname: PodsimOutOfSpares, eval_time: 10s}
      - alertname: PodsimOutOfSpares
        eval_time: 20s
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: The last spare cube is in use.}
      - {alertname: PodsimCubeBroken, eval_time: 30s}
      - {alertname: PodsimOutOfSpares, eval_time: 30s}
