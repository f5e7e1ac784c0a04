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
