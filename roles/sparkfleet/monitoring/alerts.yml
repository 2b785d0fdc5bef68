groups:
  - name: sparkfleet
    interval: 15s
    rules:
      # One stopped node stops its cluster, unless the others have gone on without it. The last word stands
      # while no node answers, so that the hosts of a stopped cluster can be switched off.
      - record: cluster:sparkfleet_stopped:max
        expr: >-
          max by (cluster) (
            sparkfleet_stopped unless sparkfleet_record_serial
            < on (cluster) group_left max by (cluster) (sparkfleet_record_serial)
          )
          or max by (cluster) (last_over_time(cluster:sparkfleet_stopped:max[1d]))

      - alert: SparkfleetDown
        expr: >-
          count by (cluster) (up{job="sparkfleet"})
          unless on (cluster) sparkfleet_phase{phase=~"serving|switching"} == 1
          unless on (cluster) cluster:sparkfleet_stopped:max == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} does not serve, or its rank 0 does not answer. Run status.py."

      - alert: SparkfleetGaveUp
        expr: >-
          max by (cluster) (sparkfleet_phase{phase="down"}) == 1
          unless on (cluster) cluster:sparkfleet_stopped:max == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} failed too often and stays down. serve.py starts it again."

      # increase() extrapolates, so two restarts may count as a little more.
      - alert: SparkfleetRestartingOften
        expr: >-
          sum by (cluster) (increase(sparkfleet_restarts_total[1h])) > 2.5
          unless on (cluster) cluster:sparkfleet_stopped:max == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster }} has restarted three times or more within an hour. Run logs.py."

      - alert: SparkfleetNodeDown
        expr: up{job="sparkfleet"} == 0 unless on (cluster) cluster:sparkfleet_stopped:max == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} gives no metrics. It is off or cut off, or it refuses the key."

      - alert: SparkfleetWatchdogDown
        expr: sparkfleet_watchdog_up == 0 unless on (cluster) cluster:sparkfleet_stopped:max == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The watchdog of {{ $labels.host }} does not answer, so the cluster cannot heal."

      - alert: SparkfleetLinkDown
        expr: >-
          (sparkfleet_link_up == 0 or sparkfleet_link_rdma_up == 0)
          unless on (cluster) cluster:sparkfleet_stopped:max == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The link of {{ $labels.host }} at {{ $labels.address }} is down. Check its cable."

      # A GB10 that runs out of memory may hang until its power is cut.
      - alert: SparkfleetLowMemory
        expr: >-
          sparkfleet_memory_available_bytes < 2 * 2^30
          unless on (cluster) cluster:sparkfleet_stopped:max == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} has less than 2 GiB of memory available."

      - alert: SparkfleetMixedReleases
        expr: >-
          count by (cluster) (count by (cluster, release) (sparkfleet_launch_info)) > 1
          unless on (cluster) sparkfleet_phase{phase="switching"} == 1
          unless on (cluster) cluster:sparkfleet_stopped:max == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The nodes of {{ $labels.cluster }} are on different releases. Run serve.py."
