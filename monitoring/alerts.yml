groups:
  - name: instar
    rules:
      - alert: InstarNoProgress
        expr: increase(instar_steps_total[30m]) == 0 and time() - process_start_time_seconds > 1800
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.run }} has made no step in 30 minutes." }
      - alert: InstarNoTrainer
        expr: count by (run) (up{role="router"} == 1) unless count by (run) (up{role="trainer"} == 1)
        for: 15m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.run }} has services, but no trainer." }
      - alert: InstarNoEngine
        expr: max by (run) (instar_engines) == 0
        for: 15m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.run }} has no engine, so its requests wait." }
      - alert: InstarProblem
        expr: instar_problem > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} of {{ $labels.run }} cannot do its job. Read its log." }
      - alert: InstarRestarts
        expr: changes(process_start_time_seconds{run!="", role!=""}[30m]) > 2
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} of {{ $labels.run }} keeps restarting. Read its log." }
      # On Kubernetes each life of the trainer is a new pod, and so a new instance. `up` has it even if it never answers.
      - alert: InstarTrainerRestarts
        expr: count by (run) (count by (run, instance) (count_over_time(up{role="trainer"}[1h]))) > 2
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.run }} has had three or more trainer pods in an hour. Read their logs." }
      # A service that crashes before it serves metrics shows no start time.
      - alert: InstarServiceDown
        expr: up{run!="", role=~"agent-pool|router|broadcaster|engine"} == 0
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} of {{ $labels.run }} does not answer. Read its log." }
      - alert: InstarEpisodesFail
        expr: |
          sum by (run, outcome) (rate(instar_episodes_total{outcome!~"done|truncated|max_turns|max_length"}[10m]))
            / on (run) group_left sum by (run) (rate(instar_episodes_total[10m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Over a tenth of the episodes of {{ $labels.run }} fail with {{ $labels.outcome }}." }
      - alert: InstarPushesFail
        expr: increase(instar_pushes_total{outcome="failed"}[15m]) > 2
        labels: { severity: warning }
        annotations: { summary: "Pushes to the engines of {{ $labels.run }} keep failing." }
      - alert: InstarGateRejects
        expr: instar_last_step{name="gated_fraction"} > 0.3
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The gate drops much of {{ $labels.run }}'s data. Lower train.lr or rollout.ahead." }
      - alert: InstarLogprobGap
        expr: instar_last_step{name="logprob_gap"} > 0.3
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.run }} trains far from the policy that sampled." }
      - alert: InstarStaleTokens
        expr: instar_last_step{name="stale_tokens"} / ignoring (name) instar_last_step{name="sampled_tokens"} > 0.2
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Over a fifth of the tokens of {{ $labels.run }} are older than train.max_lag." }
      - alert: InstarEnginesIdle
        expr: avg by (run) (rate(instar_busy_seconds_total[30m])) < 0.3
        for: 30m
        labels: { severity: info }
        annotations: { summary: "The engines of {{ $labels.run }} mostly wait. Use fewer, or raise rollout.ahead." }
      - alert: InstarMailboxFills
        expr: instar_mailbox_depth > 2000
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} of {{ $labels.run }} cannot keep up. Add a replica." }
