rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'instar_episodes_total{run="bad", outcome="done"}', values: 0+7x60 }
      - { series: 'instar_episodes_total{run="bad", outcome="timeout"}', values: 0+3x60 }
      - { series: 'instar_episodes_total{run="good", outcome="max_turns"}', values: 0+9x60 }
      - { series: 'instar_steps_total{run="bad"}', values: 5x60 }
      - { series: 'instar_steps_total{run="good"}', values: 0+1x60 }
      - { series: 'process_start_time_seconds{run="bad"}', values: 0x60 }
      - { series: 'process_start_time_seconds{run="good"}', values: 0x60 }
      - { series: 'up{run="bad", role="router"}', values: 1x60 }
      - { series: 'up{run="good", role="router"}', values: 1x60 }
      - { series: 'up{run="good", role="trainer"}', values: 1x60 }
    alert_rule_test:
      - eval_time: 20m
        alertname: InstarNoTrainer
        exp_alerts:
          - exp_labels: { run: bad, severity: critical }
            exp_annotations: { summary: "bad has services, but no trainer." }
      - eval_time: 20m
        alertname: InstarEpisodesFail
        exp_alerts:
          - exp_labels: { run: bad, outcome: timeout, severity: warning }
            exp_annotations: { summary: Over a tenth of the episodes of bad fail with timeout. }
      - { eval_time: 20m, alertname: InstarNoProgress }
      - eval_time: 40m
        alertname: InstarNoProgress
        exp_alerts:
          - exp_labels: { run: bad, severity: critical }
            exp_annotations: { summary: bad has made no step in 30 minutes. }
  - interval: 1m
    input_series:
      # Each pod lives for ten minutes, which is too short for the alerts on progress and on a missing trainer.
      - { series: 'up{run="bad", role="trainer", instance="a"}', values: 1x9 stale }
      - { series: 'up{run="bad", role="trainer", instance="b"}', values: _x11 1x9 stale }
      - { series: 'up{run="bad", role="trainer", instance="c"}', values: _x22 0x1 stale }
      - { series: 'up{run="bad", role="agent-pool", instance="pool"}', values: 0x30 }
      # One preemption, and an engine that takes ten minutes to start.
      - { series: 'up{run="good", role="trainer", instance="a"}', values: 1x9 stale }
      - { series: 'up{run="good", role="trainer", instance="b"}', values: _x11 1x90 }
      - { series: 'up{run="good", role="engine", instance="engine"}', values: _x14 0x10 1x70 }
    alert_rule_test:
      - eval_time: 24m
        alertname: InstarTrainerRestarts
        exp_alerts:
          - exp_labels: { run: bad, severity: critical }
            exp_annotations: { summary: bad has had three or more trainer pods in an hour. Read their logs. }
      - { eval_time: 90m, alertname: InstarTrainerRestarts }
      - eval_time: 24m
        alertname: InstarServiceDown
        exp_alerts:
          - exp_labels: { run: bad, role: agent-pool, instance: pool, severity: warning }
            exp_annotations: { summary: pool of bad does not answer. Read its log. }
  - interval: 1m
    input_series:
      - { series: 'instar_problem{run="bad", instance="pool"}', values: 0 1 1 }
      - { series: 'instar_problem{run="good", instance="pool"}', values: 0 0 1 }
    alert_rule_test:
      - eval_time: 2m
        alertname: InstarProblem
        exp_alerts:
          - exp_labels: { run: bad, instance: pool, severity: critical }
            exp_annotations: { summary: pool of bad cannot do its job. Read its log. }
