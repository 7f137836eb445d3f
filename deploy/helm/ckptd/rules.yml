# docs/alerts.md has a runbook for each alert.
# With TLS or a proxy, put the page's own address in the two lines that define `page`.
groups:
  # A gauge catches a run's first save, which increase() would miss. last_over_time follows the
  # gauge at once while the daemon lives, and holds its last value after a sidecar has exited.
  - name: ckptd-saves
    rules:
      - alert: CkptdSaveInvalid
        expr: last_over_time(ckptd_alarm{status="invalid"}[10m]) == 1
        labels: {severity: critical}
        annotations:
          summary: The newest save of {{ $labels.run }} is corrupt or incomplete.
          page: &run_page http://{{ $labels.instance }}/?run={{ $labels.run | urlquery }}

      - alert: CkptdSaveSuspect
        expr: last_over_time(ckptd_alarm{status="suspect"}[10m]) == 1
        labels: {severity: critical}
        annotations:
          summary: The newest save of {{ $labels.run }} loads, but its contents look wrong.
          page: *run_page

      - alert: CkptdSaveUnreadable
        expr: last_over_time(ckptd_alarm{status="unreadable"}[10m]) == 1
        labels: {severity: warning}
        annotations:
          summary: The newest save of {{ $labels.run }} could not be read.
          page: *run_page

      # A run that has been silent for a day has ended. A resumed one gets its two hours afresh.
      - alert: CkptdNoGoodSave
        expr: |
          (time() - ckptd_last_valid_timestamp_seconds > 2 * 3600) < 24 * 3600
          and ignoring (run) time() - process_start_time_seconds > 2 * 3600
        labels: {severity: warning}
        annotations:
          summary: There has been no good save of {{ $labels.run }} for two hours.
          page: *run_page

      - alert: CkptdDiskLow
        expr: ckptd_disk_low == 1
        labels: {severity: critical}
        annotations:
          summary: The disk of {{ $labels.run }} will not hold its next two saves.
          page: *run_page

  - name: ckptd-daemon
    rules:
      - alert: CkptdDown
        expr: up{job="ckptd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: ckptd on {{ $labels.instance }} does not answer.

      # The second line is for a run whose counter was above 0 at its first scrape.
      - alert: CkptdMirrorsFailing
        expr: |
          increase(ckptd_mirror_failures_total[15m]) > 0
          or (ckptd_mirror_failures_total > 0 unless last_over_time(ckptd_mirror_failures_total[1h] offset 15m))
        labels: {severity: warning}
        annotations:
          summary: Saves of {{ $labels.run }} could not be mirrored.
          page: *run_page

      - alert: CkptdStoreNearlyFull
        expr: ckptd_store_free_bytes / ckptd_store_disk_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The store on {{ $labels.instance }} has less than 10% of its disk free.
          page: &page http://{{ $labels.instance }}/

      - alert: CkptdStoreOverCap
        expr: ckptd_store_over_cap_bytes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: What the store on {{ $labels.instance }} must keep exceeds --max-store-size.
          page: *page

      - alert: CkptdMarksDamaged
        expr: ckptd_store_damaged_marks > 0
        labels: {severity: warning}
        annotations:
          summary: A tag or rejection on {{ $labels.instance }} cannot be read.
          page: *page

      - alert: CkptdMirrorRotten
        expr: increase(ckptd_rotten_mirrors_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A mirror on {{ $labels.instance }} was damaged after it was stored.
          page: *page

      - alert: CkptdBacklogGrowing
        expr: min_over_time(ckptd_backlog[5m]) > 2 and delta(ckptd_backlog[30m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Saves come faster than ckptd on {{ $labels.instance }} judges them.
          page: *page

      - alert: CkptdWebhookFailing
        expr: increase(ckptd_webhook_failures_total[15m]) >= 5
        labels: {severity: warning}
        annotations:
          summary: The webhook does not accept posts from {{ $labels.instance }}.
          page: *page

      - alert: CkptdScanErrors
        expr: ckptd_scan_errors > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Directories under {{ $labels.root }} cannot be listed.
          page: *page

  - name: ckptd-followers
    rules:
      - alert: CkptdFollowersFailing
        expr: ckptd_followers_failing > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Followers of {{ $labels.instance }} have errors.
          page: *page

      - alert: CkptdFollowersBehind
        expr: ckptd_followers_behind > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Followers of {{ $labels.instance }} have lacked their version for 30 minutes.
          page: *page

  # These metrics exist only with --etcd, --replicas or --remote.
  - name: ckptd-cluster
    rules:
      - alert: CkptdEtcdUnreachable
        expr: ckptd_etcd_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: ckptd on {{ $labels.instance }} cannot reach etcd.
          page: *page

      - alert: CkptdEtcdFull
        expr: ckptd_etcd_full == 1
        labels: {severity: critical}
        annotations:
          summary: etcd has no space for writes from {{ $labels.instance }}.
          page: *page

      - alert: CkptdNodeGone
        expr: max by (job, namespace) (ckptd_nodes_gone) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} of the cluster's nodes went without a clean stop. ckptd status says which."

      - alert: CkptdUnderReplicated
        expr: ckptd_under_replicated > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: ckptd on {{ $labels.instance }} knows of versions with too few copies.
          page: *page

      - alert: CkptdUploadsLagging
        expr: ckptd_upload_lag_seconds > 15 * 60
        labels: {severity: warning}
        annotations:
          summary: An upload from {{ $labels.instance }} has been due for over 15 minutes.
          page: *page

      - alert: CkptdUploadsFailing
        expr: increase(ckptd_upload_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Uploads from {{ $labels.instance }} keep failing.
          page: *page
