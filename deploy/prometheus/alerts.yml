groups:
  - name: podsim
    rules:
      # A dead controller's series go stale, so no alert but these two can fire for it. They know a
      # pod by its metrics too, since service discovery gives its targets a job of its own naming.
      - alert: PodsimControllerDown
        expr: >-
          up{job="podsim"} == 0
          or up == 0 and on (job, instance) last_over_time(podsim_pod_info[1d])
        for: 15s
        labels:
          severity: critical
        annotations:
          summary: The controller at {{ $labels.instance }} does not answer.

      - alert: PodsimControllerMissing
        # A target that service discovery drops has no `up` at all. It may have moved for good, so
        # it is forgotten after 15 minutes, unless there is no pod left.
        expr: >-
          group by (job, instance) (
            last_over_time(up{job="podsim"}[15m]) or last_over_time(podsim_pod_info[15m])
          ) unless on (job, instance) up
          or on () (
            absent(up{job="podsim"})
            unless on () (up and on (job, instance) last_over_time(podsim_pod_info[1d]))
          )
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: >-
            Prometheus has no target for {{ with $labels.instance }}the controller at
            {{ . }}{{ else }}any controller{{ end }}.

      - alert: PodsimChipDown
        # A chip can be lost and replaced between two scrapes.
        expr: podsim_chip_up == 0 or increase(podsim_chip_replacements_total[2m]) > 0
        labels:
          severity: critical
        annotations:
          summary: Chip {{ $labels.chip }} is down, or was in the last 2 minutes.

      - alert: PodsimLinkDegraded
        expr: podsim_link_health_ratio < 1
        labels:
          severity: warning
        annotations:
          summary: >-
            The link from chip {{ $labels.chip }} to {{ $labels.neighbour }} has
            {{ $value | humanizePercentage }} of its bandwidth.

      - alert: PodsimCubeBroken
        expr: podsim_cube_info{state="broken"}
        labels:
          severity: warning
        annotations:
          summary: Cube {{ $labels.cube }} waits for repair.

      - alert: PodsimOutOfSpares
        # A pod that was started without spares has no broken cube either.
        expr: podsim_spare_cubes == 0 and podsim_broken_cubes > 0
        labels:
          severity: critical
        annotations:
          summary: The last spare cube is in use.

      - alert: PodsimHbmNearlyFull
        expr: podsim_chip_hbm_peak_ratio > 0.9
        for: 15s
        labels:
          severity: warning
        annotations:
          summary: Chip {{ $labels.chip }} peaks at {{ $value | humanizePercentage }} of its HBM.

      - alert: PodsimJobStalled
        # An emulated step can take minutes, so the limit grows with the job's own.
        expr: >-
          time() - podsim_job_progress_timestamp_seconds > 120
          and podsim_job_running == 1
          unless time() - podsim_job_progress_timestamp_seconds < 5 * podsim_job_step_wall_seconds
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_id }} has made no step for {{ $value | humanizeDuration }}.

      - alert: PodsimLossNotFinite
        # Only NaN and infinity are not 0 when multiplied by 0. The job may have ended since.
        expr: >-
          podsim_job_metric{key=~"(?i).*loss.*"} * 0 != 0
          and ignoring (key) time() - podsim_job_progress_timestamp_seconds < 300
        labels:
          severity: critical
        annotations:
          summary: The {{ $labels.key }} of job {{ $labels.job_id }} is not finite.

      - alert: PodsimRepeatedRecompilation
        expr: increase(podsim_recompilations_total[5m]) > 5
        labels:
          severity: warning
        annotations:
          summary: A script keeps compiling the same program. Pad its batches to a fixed shape.
