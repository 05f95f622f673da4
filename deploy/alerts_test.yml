rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a failing store, but not a blip
    interval: 1m
    input_series:
      - {series: 'dedup_store_errors_total{dedup_namespace="down"}', values: 0+60x10}
      - {series: 'dedup_store_errors_total{dedup_namespace="blip"}', values: 0 0 5x8}
    alert_rule_test:
      - {alertname: DedupStoreFailing, eval_time: 2m, exp_alerts: []}
      - alertname: DedupStoreFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, dedup_namespace: down}
            exp_annotations:
              summary: The store of down is failing
              description: &DedupStoreFailing |
                Messages are held and HTTP requests get 503; nothing is lost.
                Run dedupctl doctor, and read the service's log for the store's error.
                Work resumes by itself once the store answers.

  - name: long waits, here or in the broker, but not a takeover
    interval: 1m
    input_series:
      - {series: 'dedup_wait_seconds_bucket{dedup_namespace="n", scope="slow", le="15"}', values: 0x20}
      - {series: 'dedup_wait_seconds_bucket{dedup_namespace="n", scope="slow", le="60"}', values: 0+9x20}
      - {series: 'dedup_wait_seconds_bucket{dedup_namespace="n", scope="slow", le="+Inf"}', values: 0+9x20}
      - {series: 'dedup_wait_seconds_bucket{dedup_namespace="n", scope="quick", le="15"}', values: 0+9x20}
      - {series: 'dedup_wait_seconds_bucket{dedup_namespace="n", scope="quick", le="60"}', values: 0+9x20}
      - {series: 'dedup_wait_seconds_bucket{dedup_namespace="n", scope="quick", le="+Inf"}', values: 0+9x20}
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="stuck", outcome="deferred"}', values: 0+60x20}
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="takeover", outcome="deferred"}', values: 0 2000x19}
    alert_rule_test:
      - {alertname: DedupLongWaits, eval_time: 5m, exp_alerts: []}
      - alertname: DedupLongWaits
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, dedup_namespace: "n", scope: slow}
            exp_annotations:
              summary: Work in n/slow keeps waiting
              description: &DedupLongWaits |
                Messages are waiting for a key that stays claimed, for the store, or for a
                dependency that is down; the consumer's Health says which. Handlers that
                return dedup.Defer count here too.
                Look for a stuck handler: dedup_claims_in_flight that does not fall.
                dedupctl key show says whether a key is claimed; restart the stuck process.
          - exp_labels: {severity: warning, dedup_namespace: "n", scope: stuck}
            exp_annotations:
              summary: Work in n/stuck keeps waiting
              description: *DedupLongWaits

  - name: a lost lease, also as a process's first event
    interval: 1m
    input_series:
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="lost", outcome="lease_lost"}', values: 0x14 1x20}
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="new", outcome="unrecorded"}', values: _x15 1x20}
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="fine", outcome="lease_lost"}', values: 0x35}
    alert_rule_test:
      - {alertname: DedupLeaseLost, eval_time: 14m, exp_alerts: []}
      - alertname: DedupLeaseLost
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, dedup_namespace: "n", scope: lost}
            exp_annotations:
              summary: Work in n/lost may run twice
              description: &DedupLeaseLost |
                A handler lost its claim, or its completion was not stored.
                The service's log names each key: check those for doubled effects.
                If pauses or store latency come near the lease, raise the lease.
          - exp_labels: {severity: critical, dedup_namespace: "n", scope: new}
            exp_annotations:
              summary: Work in n/new may run twice
              description: *DedupLeaseLost
      - {alertname: DedupLeaseLost, eval_time: 30m, exp_alerts: []}

  - name: key conflicts
    interval: 1m
    input_series:
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="reused", outcome="conflict"}', values: 0x14 3x20}
    alert_rule_test:
      - {alertname: DedupKeyConflicts, eval_time: 14m, exp_alerts: []}
      - alertname: DedupKeyConflicts
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, dedup_namespace: "n", scope: reused}
            exp_annotations:
              summary: Keys in n/reused are being reused for different content
              description: &DedupKeyConflicts |
                A producer or client gives new work an old key. It was refused.
                Mend the producer, and send that work again under new keys.

  - name: refused tokens, but not the odd double click
    interval: 1m
    input_series:
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="bad", outcome="token_refused"}', values: 0+60x20}
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="bad", outcome="token_redeemed"}', values: 0+60x20}
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="clicks", outcome="token_refused"}', values: 0+10x20}
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="clicks", outcome="token_redeemed"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: DedupTokensRefused, eval_time: 5m, exp_alerts: []}
      - alertname: DedupTokensRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, dedup_namespace: "n", scope: bad}
            exp_annotations:
              summary: Many tokens of n/bad are refused
              description: &DedupTokensRefused |
                The response's code gives the reason. Expired: raise the TTL.
                Used: look for a cached form. Unknown: the store has lost data.
                Wrong caller: tokens are shared or stolen.

  - name: a jump in duplicates, but not a steady rate
    interval: 1m
    input_series:
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="jump", outcome="duplicate"}', values: 0+60x100 6000+900x20}
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="steady", outcome="duplicate"}', values: 0+900x121}
    alert_rule_test:
      - {alertname: DedupDuplicatesJumped, eval_time: 100m, exp_alerts: []}
      - alertname: DedupDuplicatesJumped
        eval_time: 118m
        exp_alerts:
          - exp_labels: {severity: warning, dedup_namespace: "n", scope: jump}
            exp_annotations:
              summary: Duplicates in n/jump have jumped
              description: &DedupDuplicatesJumped |
                A producer may be retrying in a loop, which is harmless.
                But if handled work fell as duplicates rose, new work is getting old IDs
                and is being skipped: stop that producer now.

  - name: new dead letters, but not old ones
    interval: 1m
    input_series:
      - {series: 'dedup_outcomes_total{dedup_namespace="n", scope="orders", outcome="dead_lettered"}', values: 0x14 1x20}
    alert_rule_test:
      - {alertname: DedupNewDeadLetters, eval_time: 14m, exp_alerts: []}
      - alertname: DedupNewDeadLetters
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, dedup_namespace: "n", scope: orders}
            exp_annotations:
              summary: Messages from n/orders were parked
              description: &DedupNewDeadLetters |
                dedupctl dead summary QUEUE gives the causes.
                docs/dead-letters.md shows how to replay, delete or mend the messages of each.
      - {alertname: DedupNewDeadLetters, eval_time: 30m, exp_alerts: []}

  - name: an outbox that is stuck or unreadable, but not a busy one, nor one replica's bad link
    interval: 1m
    input_series:
      - {series: 'dedup_outbox_oldest_seconds{dedup_namespace="stuck", instance="a"}', values: 0+60x10 0x10}
      - {series: 'dedup_outbox_oldest_seconds{dedup_namespace="stuck", instance="b"}', values: 0+60x10 0x10}
      - {series: 'dedup_outbox_oldest_seconds{dedup_namespace="busy", instance="a"}', values: 1 90 150 200 30 1x15}
      - {series: 'dedup_outbox_readable{dedup_namespace="busy", instance="a"}', values: 1x20}
      - {series: 'dedup_outbox_readable{dedup_namespace="busy", instance="b"}', values: 0x20}
      - {series: 'dedup_outbox_readable{dedup_namespace="blind", instance="a"}', values: 1x2 0x7 1x10}
    alert_rule_test:
      - {alertname: DedupOutboxStuck, eval_time: 5m, exp_alerts: []}
      - alertname: DedupOutboxStuck
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, dedup_namespace: stuck}
            exp_annotations:
              summary: Events in the outbox of stuck are not leaving
              description: &DedupOutboxStuck |
                The oldest event keeps waiting, or the backlog cannot be read; nothing is lost.
                dedupctl outbox gives each topic's first event, and why it failed.
                If it shows no failures, check that a relay is running and keeping up.
          - exp_labels: {severity: critical, dedup_namespace: blind}
            exp_annotations:
              summary: Events in the outbox of blind are not leaving
              description: *DedupOutboxStuck
      - {alertname: DedupOutboxStuck, eval_time: 12m, exp_alerts: []}

  - name: parked messages that stay
    interval: 1m
    input_series:
      - {series: 'dedup_queue_messages{dedup_namespace="n", queue="bad", state="parked"}', values: 3x100 0 3x100 stale 3x200}
      - {series: 'dedup_queue_messages{dedup_namespace="n", queue="good", state="parked"}', values: 3x100 0x300}
    alert_rule_test:
      - {alertname: DedupDeadQueueNotEmpty, eval_time: 2m, exp_alerts: []}
      - alertname: DedupDeadQueueNotEmpty
        eval_time: 370m
        exp_alerts:
          - exp_labels: {severity: warning, dedup_namespace: "n", queue: bad}
            exp_annotations:
              summary: n/bad has had parked messages for hours
              description: |
                They are not handled until somebody acts, and a replay after the retention can run twice.
                dedupctl dead summary QUEUE gives the causes.

  - name: a backlog that nothing works on, but not one that is worked on
    interval: 1m
    input_series:
      - {series: 'dedup_queue_messages{dedup_namespace="n", queue="bad", state="ready"}', values: 50x20}
      - {series: 'dedup_queue_messages{dedup_namespace="n", queue="good", state="ready"}', values: 50x20}
      - {series: 'dedup_consumer_slots_in_use{dedup_namespace="n", queue="bad"}', values: 0x20}
      - {series: 'dedup_consumer_slots_in_use{dedup_namespace="n", queue="good"}', values: 4x20}
    alert_rule_test:
      - {alertname: DedupBacklogNotMoving, eval_time: 2m, exp_alerts: []}
      - alertname: DedupBacklogNotMoving
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, dedup_namespace: "n", queue: bad}
            exp_annotations:
              summary: n/bad has messages, and no handler runs
              description: |
                It is paused, or rate limited, or an ordered queue is held by messages that wait.
                Read the consumer's Health and log, and run dedupctl queues QUEUE.

  - name: no connection, but not a pause
    interval: 1m
    input_series:
      - {series: 'dedup_consumer_connected{dedup_namespace="n", queue="bad"}', values: 0x10}
      - {series: 'dedup_consumer_connected{dedup_namespace="n", queue="good"}', values: 0x10}
      - {series: 'dedup_consumer_paused{dedup_namespace="n", queue="bad"}', values: 0x10}
      - {series: 'dedup_consumer_paused{dedup_namespace="n", queue="good"}', values: 1x10}
    alert_rule_test:
      - {alertname: DedupConsumerDisconnected, eval_time: 2m, exp_alerts: []}
      - alertname: DedupConsumerDisconnected
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, dedup_namespace: "n", queue: bad}
            exp_annotations:
              summary: No replica of n/bad is connected
              description: |
                Messages wait in the broker; nothing is lost.
                The service's log has the broker's error. Run dedupctl doctor QUEUE.

  - name: an outage, but not a short one
    interval: 1m
    input_series:
      - {series: 'dedup_consumer_outage{dedup_namespace="n", queue="bad"}', values: 1x10}
      - {series: 'dedup_consumer_outage{dedup_namespace="n", queue="good"}', values: 1 1 0x8}
    alert_rule_test:
      - {alertname: DedupConsumerOutage, eval_time: 2m, exp_alerts: []}
      - alertname: DedupConsumerOutage
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, dedup_namespace: "n", queue: bad}
            exp_annotations:
              summary: Every message of n/bad fails
              description: |
                They are held and spend no attempts, until one succeeds.
                The consumer's Health has the latest error. Mend the service that it names.

  - name: handlers that hang, but not ones that are all busy
    interval: 1m
    input_series:
      - {series: 'dedup_consumer_slots_in_use{dedup_namespace="n", queue="q", instance="hangs"}', values: 8x30}
      - {series: 'dedup_consumer_slots{dedup_namespace="n", queue="q", instance="hangs"}', values: 8x30}
      - {series: 'dedup_outcomes_total{outcome="handled", instance="hangs"}', values: 5x30}
      - {series: 'dedup_consumer_slots_in_use{dedup_namespace="n", queue="q", instance="busy"}', values: 8x30}
      - {series: 'dedup_consumer_slots{dedup_namespace="n", queue="q", instance="busy"}', values: 8x30}
      - {series: 'dedup_outcomes_total{outcome="handled", instance="busy"}', values: 5+5x30}
    alert_rule_test:
      - {alertname: DedupHandlersStuck, eval_time: 10m, exp_alerts: []}
      - alertname: DedupHandlersStuck
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, dedup_namespace: "n", queue: q, instance: hangs}
            exp_annotations:
              summary: Every slot of n/q is taken, and no handler returns
              description: |
                Unless the store is down or handlers take this long, they hang. Restart that replica.
