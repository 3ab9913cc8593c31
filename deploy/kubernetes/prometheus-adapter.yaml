# These are values for the prometheus-adapter chart. They publish each pod's queue to the autoscaler.
rules:
  custom:
    - seriesQuery: 'inf_queue_size{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      # A queue fills and empties many times a second, so one sample says little.
      metricsQuery: max(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m])) by (<<.GroupBy>>)
