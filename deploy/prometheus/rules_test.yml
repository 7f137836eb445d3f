# promtool test rules deploy/prometheus/rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: invalid fires on a first save, resolves at a good one, and outlasts the daemon
    interval: 1m
    input_series:
      - series: ckptd_alarm{instance="a",run="runs/gpt",status="invalid"}
        values: _ 1 0 1 stale
      - series: ckptd_alarm{instance="a",run="runs/gpt",status="suspect"}
        values: _ 0 1 0 stale
    alert_rule_test:
      - eval_time: 1m
        alertname: CkptdSaveInvalid
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, run: runs/gpt, status: invalid}
            exp_annotations:
              summary: The newest save of runs/gpt is corrupt or incomplete.
              page: http://a/?run=runs%2Fgpt
      - {eval_time: 2m, alertname: CkptdSaveInvalid, exp_alerts: []}
      - eval_time: 12m
        alertname: CkptdSaveInvalid
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, run: runs/gpt, status: invalid}
            exp_annotations:
              summary: The newest save of runs/gpt is corrupt or incomplete.
              page: http://a/?run=runs%2Fgpt
      - {eval_time: 14m, alertname: CkptdSaveInvalid, exp_alerts: []}

  - name: suspect fires on a first save, resolves at a good one, and outlasts the daemon
    interval: 1m
    input_series:
      - series: ckptd_alarm{instance="a",run="runs/gpt",status="suspect"}
        values: _ 1 0 1 stale
      - series: ckptd_alarm{instance="a",run="runs/gpt",status="invalid"}
        values: _ 0 1 0 stale
    alert_rule_test:
      - eval_time: 1m
        alertname: CkptdSaveSuspect
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, run: runs/gpt, status: suspect}
            exp_annotations:
              summary: The newest save of runs/gpt loads, but its contents look wrong.
              page: http://a/?run=runs%2Fgpt
      - {eval_time: 2m, alertname: CkptdSaveSuspect, exp_alerts: []}
      - eval_time: 12m
        alertname: CkptdSaveSuspect
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, run: runs/gpt, status: suspect}
            exp_annotations:
              summary: The newest save of runs/gpt loads, but its contents look wrong.
              page: http://a/?run=runs%2Fgpt
      - {eval_time: 14m, alertname: CkptdSaveSuspect, exp_alerts: []}

  - name: unreadable fires on a first save, resolves at a good one, and outlasts the daemon
    interval: 1m
    input_series:
      - series: ckptd_alarm{instance="a",run="runs/gpt",status="unreadable"}
        values: _ 1 0 1 stale
      - series: ckptd_alarm{instance="a",run="runs/gpt",status="invalid"}
        values: _ 0 1 0 stale
    alert_rule_test:
      - eval_time: 1m
        alertname: CkptdSaveUnreadable
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, run: runs/gpt, status: unreadable}
            exp_annotations:
              summary: The newest save of runs/gpt could not be read.
              page: http://a/?run=runs%2Fgpt
      - {eval_time: 2m, alertname: CkptdSaveUnreadable, exp_alerts: []}
      - eval_time: 12m
        alertname: CkptdSaveUnreadable
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, run: runs/gpt, status: unreadable}
            exp_annotations:
              summary: The newest save of runs/gpt could not be read.
              page: http://a/?run=runs%2Fgpt
      - {eval_time: 14m, alertname: CkptdSaveUnreadable, exp_alerts: []}

  - name: no good save fires after two hours and ends after a day, but spares a resumed run
    interval: 1m
    input_series:
      - series: ckptd_last_valid_timestamp_seconds{instance="a",run="runs/gpt"}
        values: 0x1450
      - series: process_start_time_seconds{instance="a"}
        values: 0x1450
      - series: ckptd_last_valid_timestamp_seconds{instance="a",run="runs/busy"}
        values: 0+60x1450
      - series: ckptd_last_valid_timestamp_seconds{instance="b",run="runs/resumed"}
        values: _x100 0x60
      - series: process_start_time_seconds{instance="b"}
        values: _x100 6000x60
    alert_rule_test:
      - {eval_time: 119m, alertname: CkptdNoGoodSave, exp_alerts: []}
      - eval_time: 121m
        alertname: CkptdNoGoodSave
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, run: runs/gpt}
            exp_annotations:
              summary: There has been no good save of runs/gpt for two hours.
              page: http://a/?run=runs%2Fgpt
      - {eval_time: 1441m, alertname: CkptdNoGoodSave, exp_alerts: []}

  - name: down ignores a restart, a job that ended and other targets
    interval: 1m
    input_series:
      - series: up{instance="a",job="ckptd"}
        values: 1 0 1 0x5
      - series: up{instance="b",job="ckptd"}
        values: 1 0 stale
      - series: up{instance="a",job="other"}
        values: 0x8
    alert_rule_test:
      - {eval_time: 4m, alertname: CkptdDown, exp_alerts: []}
      - eval_time: 5m
        alertname: CkptdDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job: ckptd}
            exp_annotations:
              summary: ckptd on a does not answer.

  - name: mirror failures fire from a counter's first value, and at each later rise
    interval: 1m
    input_series:
      - series: ckptd_mirror_failures_total{instance="a",run="runs/gpt"}
        values: 1x30 2x30
      - series: ckptd_mirror_failures_total{instance="a",run="runs/fine"}
        values: 0x60
    alert_rule_test:
      - eval_time: 0m
        alertname: CkptdMirrorsFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, run: runs/gpt}
            exp_annotations:
              summary: Saves of runs/gpt could not be mirrored.
              page: http://a/?run=runs%2Fgpt
      - {eval_time: 20m, alertname: CkptdMirrorsFailing, exp_alerts: []}
      - eval_time: 31m
        alertname: CkptdMirrorsFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, run: runs/gpt}
            exp_annotations:
              summary: Saves of runs/gpt could not be mirrored.
              page: http://a/?run=runs%2Fgpt
      - {eval_time: 50m, alertname: CkptdMirrorsFailing, exp_alerts: []}

  - name: a store is nearly full below a tenth free
    interval: 1m
    input_series:
      - series: ckptd_store_free_bytes{instance="a"}
        values: 11x9 9x9
      - series: ckptd_store_disk_bytes{instance="a"}
        values: 100x19
    alert_rule_test:
      - {eval_time: 14m, alertname: CkptdStoreNearlyFull, exp_alerts: []}
      - eval_time: 15m
        alertname: CkptdStoreNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The store on a has less than 10% of its disk free.
              page: http://a/

  - name: a rotten mirror fires for an hour
    interval: 1m
    input_series:
      - series: ckptd_rotten_mirrors_total{instance="a"}
        values: 0 0 1x70
    alert_rule_test:
      - {eval_time: 1m, alertname: CkptdMirrorRotten, exp_alerts: []}
      - eval_time: 2m
        alertname: CkptdMirrorRotten
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A mirror on a was damaged after it was stored.
              page: http://a/
      - {eval_time: 65m, alertname: CkptdMirrorRotten, exp_alerts: []}

  - name: a backlog fires while it grows, but not in a burst or while it drains
    interval: 1m
    input_series:
      - series: ckptd_backlog{instance="a"}
        values: 0+1x30
      - series: ckptd_backlog{instance="burst"}
        values: 0 9 9 9 0x26
      - series: ckptd_backlog{instance="draining"}
        values: 90-1x30
    alert_rule_test:
      - {eval_time: 12m, alertname: CkptdBacklogGrowing, exp_alerts: []}
      - eval_time: 20m
        alertname: CkptdBacklogGrowing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Saves come faster than ckptd on a judges them.
              page: http://a/

  - name: a webhook may fail once
    interval: 1m
    input_series:
      - series: ckptd_webhook_failures_total{instance="a"}
        values: 0 1x19 2+1x9
    alert_rule_test:
      - {eval_time: 10m, alertname: CkptdWebhookFailing, exp_alerts: []}
      - eval_time: 28m
        alertname: CkptdWebhookFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The webhook does not accept posts from a.
              page: http://a/

  - name: scan errors must last
    interval: 1m
    input_series:
      - series: ckptd_scan_errors{instance="a",root="runs"}
        values: 1 0 1x9
    alert_rule_test:
      - {eval_time: 6m, alertname: CkptdScanErrors, exp_alerts: []}
      - eval_time: 7m
        alertname: CkptdScanErrors
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, root: runs}
            exp_annotations:
              summary: Directories under runs cannot be listed.
              page: http://a/

  - name: etcd may be away for a moment
    interval: 1m
    input_series:
      - series: ckptd_etcd_up{instance="a"}
        values: 1 0 1 0x5
    alert_rule_test:
      - {eval_time: 4m, alertname: CkptdEtcdUnreachable, exp_alerts: []}
      - eval_time: 5m
        alertname: CkptdEtcdUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: ckptd on a cannot reach etcd.
              page: http://a/

  - name: a gone node fires once for the cluster
    interval: 1m
    input_series:
      - series: ckptd_nodes_gone{instance="a"}
        values: 0 1 1 0
      - series: ckptd_nodes_gone{instance="b"}
        values: 0 1 1 0
    alert_rule_test:
      - {eval_time: 1m, alertname: CkptdNodeGone, exp_alerts: []}
      - eval_time: 2m
        alertname: CkptdNodeGone
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 1 of the cluster's nodes went without a clean stop. ckptd status says which.
      - {eval_time: 3m, alertname: CkptdNodeGone, exp_alerts: []}

  - name: a low disk fires at once, and ends when there is room
    interval: 1m
    input_series:
      - series: ckptd_disk_low{instance="a",run="gpt"}
        values: 0 1 0
    alert_rule_test:
      - {eval_time: 0m, alertname: CkptdDiskLow, exp_alerts: []}
      - eval_time: 1m
        alertname: CkptdDiskLow
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, run: gpt}
            exp_annotations:
              summary: The disk of gpt will not hold its next two saves.
              page: http://a/?run=gpt
      - {eval_time: 2m, alertname: CkptdDiskLow, exp_alerts: []}

  - name: copies get ten minutes to be made
    interval: 1m
    input_series:
      - series: ckptd_under_replicated{instance="a"}
        values: 1 0 1x15
    alert_rule_test:
      - {eval_time: 11m, alertname: CkptdUnderReplicated, exp_alerts: []}
      - eval_time: 12m
        alertname: CkptdUnderReplicated
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: ckptd on a knows of versions with too few copies.
              page: http://a/

  - name: an upload may take 15 minutes
    interval: 1m
    input_series:
      - series: ckptd_upload_lag_seconds{instance="a"}
        values: 0+60x16 0
    alert_rule_test:
      - {eval_time: 15m, alertname: CkptdUploadsLagging, exp_alerts: []}
      - eval_time: 16m
        alertname: CkptdUploadsLagging
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: An upload from a has been due for over 15 minutes.
              page: http://a/
      - {eval_time: 17m, alertname: CkptdUploadsLagging, exp_alerts: []}

  - name: an upload may be retried
    interval: 1m
    input_series:
      - series: ckptd_upload_failures_total{instance="a"}
        values: 0 3x19 4+1x15
    alert_rule_test:
      - {eval_time: 12m, alertname: CkptdUploadsFailing, exp_alerts: []}
      - eval_time: 32m
        alertname: CkptdUploadsFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Uploads from a keep failing.
              page: http://a/

  - name: a store may be over its cap while a mirror is being read
    interval: 1m
    input_series:
      - series: ckptd_store_over_cap_bytes{instance="a"}
        values: 9x10 0 9x15 0
    alert_rule_test:
      - {eval_time: 26m, alertname: CkptdStoreOverCap, exp_alerts: []}
      - eval_time: 27m
        alertname: CkptdStoreOverCap
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: What the store on a must keep exceeds --max-store-size.
              page: http://a/
      - {eval_time: 28m, alertname: CkptdStoreOverCap, exp_alerts: []}

  - name: a damaged mark fires until it is mended
    interval: 1m
    input_series:
      - series: ckptd_store_damaged_marks{instance="a"}
        values: 0 2 0
    alert_rule_test:
      - {eval_time: 0m, alertname: CkptdMarksDamaged, exp_alerts: []}
      - eval_time: 1m
        alertname: CkptdMarksDamaged
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A tag or rejection on a cannot be read.
              page: http://a/
      - {eval_time: 2m, alertname: CkptdMarksDamaged, exp_alerts: []}

  - name: a full etcd fires at once
    interval: 1m
    input_series:
      - series: ckptd_etcd_full{instance="a"}
        values: 0 1 0
    alert_rule_test:
      - {eval_time: 0m, alertname: CkptdEtcdFull, exp_alerts: []}
      - eval_time: 1m
        alertname: CkptdEtcdFull
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: etcd has no space for writes from a.
              page: http://a/
      - {eval_time: 2m, alertname: CkptdEtcdFull, exp_alerts: []}

  - name: a follower may fail for a moment
    interval: 1m
    input_series:
      - series: ckptd_followers_failing{instance="a"}
        values: 1 0 1x5 0
    alert_rule_test:
      - {eval_time: 6m, alertname: CkptdFollowersFailing, exp_alerts: []}
      - eval_time: 7m
        alertname: CkptdFollowersFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Followers of a have errors.
              page: http://a/
      - {eval_time: 8m, alertname: CkptdFollowersFailing, exp_alerts: []}

  - name: a rollout gets half an hour
    interval: 1m
    input_series:
      - series: ckptd_followers_behind{instance="a"}
        values: 4x20 0 1x30 0
    alert_rule_test:
      - {eval_time: 51m, alertname: CkptdFollowersBehind, exp_alerts: []}
      - eval_time: 52m
        alertname: CkptdFollowersBehind
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Followers of a have lacked their version for 30 minutes.
              page: http://a/
      - {eval_time: 53m, alertname: CkptdFollowersBehind, exp_alerts: []}
