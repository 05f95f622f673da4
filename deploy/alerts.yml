groups:
  - name: watermill-dedup
    rules:
      - alert: DedupStoreFailing
        expr: |
          sum by (dedup_namespace) (rate(dedup_store_errors_total[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The store of {{ $labels.dedup_namespace }} is failing"
          description: |
            Messages are held and HTTP requests get 503; nothing is lost.
            Run dedupctl doctor, and read the service's log for the store's error.
            Work resumes by itself once the store answers.

      - alert: DedupLongWaits
        expr: |
          histogram_quantile(0.99, sum by (dedup_namespace, scope, le) (rate(dedup_wait_seconds_bucket[5m]))) > 15
          or sum by (dedup_namespace, scope) (rate(dedup_outcomes_total{outcome="deferred"}[2m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Work in {{ $labels.dedup_namespace }}/{{ $labels.scope }} keeps waiting"
          description: |
            Messages are waiting for a key that stays claimed, for the store, or for a
            dependency that is down; the consumer's Health says which. Handlers that
            return dedup.Defer count here too.
            Look for a stuck handler: dedup_claims_in_flight that does not fall.
            dedupctl key show says whether a key is claimed; restart the stuck process.

      - alert: DedupLeaseLost
        expr: |
          sum by (dedup_namespace, scope) (
            increase(dedup_outcomes_total{outcome=~"lease_lost|unrecorded"}[10m]) > 0
            or (dedup_outcomes_total{outcome=~"lease_lost|unrecorded"} > 0 unless dedup_outcomes_total{outcome=~"lease_lost|unrecorded"} offset 10m)
          )
        labels: {severity: critical}
        annotations:
          summary: "Work in {{ $labels.dedup_namespace }}/{{ $labels.scope }} may run twice"
          description: |
            A handler lost its claim, or its completion was not stored.
            The service's log names each key: check those for doubled effects.
            If pauses or store latency come near the lease, raise the lease.

      - alert: DedupKeyConflicts
        expr: |
          sum by (dedup_namespace, scope) (
            increase(dedup_outcomes_total{outcome=~"conflict"}[10m]) > 0
            or (dedup_outcomes_total{outcome=~"conflict"} > 0 unless dedup_outcomes_total{outcome=~"conflict"} offset 10m)
          )
        labels: {severity: warning}
        annotations:
          summary: "Keys in {{ $labels.dedup_namespace }}/{{ $labels.scope }} are being reused for different content"
          description: |
            A producer or client gives new work an old key. It was refused.
            Mend the producer, and send that work again under new keys.

      - alert: DedupTokensRefused
        expr: |
          sum by (dedup_namespace, scope) (rate(dedup_outcomes_total{outcome="token_refused"}[5m]))
          > 0.1 + 0.5 * sum by (dedup_namespace, scope) (rate(dedup_outcomes_total{outcome="token_redeemed"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Many tokens of {{ $labels.dedup_namespace }}/{{ $labels.scope }} are refused"
          description: |
            The response's code gives the reason. Expired: raise the TTL.
            Used: look for a cached form. Unknown: the store has lost data.
            Wrong caller: tokens are shared or stolen.

      - alert: DedupDuplicatesJumped
        expr: |
          sum by (dedup_namespace, scope) (rate(dedup_outcomes_total{outcome="duplicate"}[5m]))
          > 1 + 3 * sum by (dedup_namespace, scope) (rate(dedup_outcomes_total{outcome="duplicate"}[1h] offset 30m))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Duplicates in {{ $labels.dedup_namespace }}/{{ $labels.scope }} have jumped"
          description: |
            A producer may be retrying in a loop, which is harmless.
            But if handled work fell as duplicates rose, new work is getting old IDs
            and is being skipped: stop that producer now.

      - alert: DedupNewDeadLetters
        expr: |
          sum by (dedup_namespace, scope) (
            increase(dedup_outcomes_total{outcome=~"dead_lettered"}[10m]) > 0
            or (dedup_outcomes_total{outcome=~"dead_lettered"} > 0 unless dedup_outcomes_total{outcome=~"dead_lettered"} offset 10m)
          )
        labels: {severity: warning}
        annotations:
          summary: "Messages from {{ $labels.dedup_namespace }}/{{ $labels.scope }} were parked"
          description: |
            dedupctl dead summary QUEUE gives the causes.
            docs/dead-letters.md shows how to replay, delete or mend the messages of each.

      - alert: DedupOutboxStuck
        expr: |
          max by (dedup_namespace) (dedup_outbox_oldest_seconds) > 120
          or max by (dedup_namespace) (dedup_outbox_readable) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Events in the outbox of {{ $labels.dedup_namespace }} are not leaving"
          description: |
            The oldest event keeps waiting, or the backlog cannot be read; nothing is lost.
            dedupctl outbox gives each topic's first event, and why it failed.
            If it shows no failures, check that a relay is running and keeping up.

      # It looks back, so that a restart or a count that the broker misses does not start the hours anew.
      - alert: DedupDeadQueueNotEmpty
        expr: |
          max by (dedup_namespace, queue) (max_over_time(dedup_queue_messages{state="parked"}[5m])) > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dedup_namespace }}/{{ $labels.queue }} has had parked messages for hours"
          description: |
            They are not handled until somebody acts, and a replay after the retention can run twice.
            dedupctl dead summary QUEUE gives the causes.

      - alert: DedupBacklogNotMoving
        expr: |
          max by (dedup_namespace, queue) (dedup_queue_messages{state="ready"}) > 0
          and max by (dedup_namespace, queue) (delta(dedup_queue_messages{state="ready"}[2m])) >= 0
          and sum by (dedup_namespace, queue) (dedup_consumer_slots_in_use) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.dedup_namespace }}/{{ $labels.queue }} has messages, and no handler runs"
          description: |
            It is paused, or rate limited, or an ordered queue is held by messages that wait.
            Read the consumer's Health and log, and run dedupctl queues QUEUE.

      - alert: DedupConsumerDisconnected
        expr: |
          max by (dedup_namespace, queue) (dedup_consumer_connected + dedup_consumer_paused) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.dedup_namespace }}/{{ $labels.queue }} is connected"
          description: |
            Messages wait in the broker; nothing is lost.
            The service's log has the broker's error. Run dedupctl doctor QUEUE.

      - alert: DedupConsumerOutage
        expr: |
          max by (dedup_namespace, queue) (dedup_consumer_outage) == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Every message of {{ $labels.dedup_namespace }}/{{ $labels.queue }} fails"
          description: |
            They are held and spend no attempts, until one succeeds.
            The consumer's Health has the latest error. Mend the service that it names.

      - alert: DedupHandlersStuck
        expr: |
          dedup_consumer_slots_in_use >= dedup_consumer_slots
          and on (instance) sum by (instance) (rate(dedup_outcomes_total{outcome=~"handled|failed|duplicate"}[5m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Every slot of {{ $labels.dedup_namespace }}/{{ $labels.queue }} is taken, and no handler returns"
          description: |
            Unless the store is down or handlers take this long, they hang. Restart that replica.
