groups:
  - name: graphreel
    rules:
      - alert: GraphreelDown
        expr: up{job="graphreel"} == 0 or absent(up{job="graphreel"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A server cannot be scraped. Check that it runs, and that the scrape has the token.

      - alert: GraphreelNotReady
        expr: graphreel_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker will start. Read the server's log, and check the GPU with nvidia-smi.

      - alert: GraphreelDeviceFault
        expr: increase(graphreel_device_faults_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} or its driver failed. Look for Xid lines in the kernel's log."

      - alert: GraphreelStorageFailing
        expr: >-
          increase(graphreel_failures_total{code="Io"}[5m]) > 0
          or ignoring (code) min_over_time(graphreel_failures_unstored[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The disk is full or the database is down. State in use is only on this machine.

      - alert: GraphreelServerFailures
        expr: >-
          increase(graphreel_failures_total{code=~"Internal|CudaDriver|DeviceInit|WorkerLost|Graph(Create|Capture|Instantiate)|ModuleLoad|MemoryAllocation|HostToDevice|DeviceToHost|Stream(Create|Sync)"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests failed through no fault of their own. See /v1/failures?code={{ $labels.code }}.

      - alert: GraphreelWorkerRestarting
        expr: increase(graphreel_worker_restarts_total[10m]) > 5
        labels: {severity: warning}
        annotations:
          summary: Kernels keep faulting on {{ $labels.device }}. /v1/failures/summary names them.

      - alert: GraphreelPipelineIsolated
        expr: graphreel_pipeline_isolated == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} runs one replay at a time. Fix its kernel and replace it."

      - alert: GraphreelOverloaded
        expr: rate(graphreel_failures_total{code="Overloaded"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests are being refused. Add replicas, or raise the limit that they name.

      - alert: GraphreelOutOfMemory
        expr: increase(graphreel_failures_total{code="OutOfMemory"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A pipeline does not fit, even with idle graphs evicted.

      - alert: GraphreelGraphChurn
        expr: rate(graphreel_evictions_total[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Graphs are evicted and captured again. Pad shapes, or raise --max-graphs.

      - alert: GraphreelStateLost
        expr: increase(graphreel_failures_total{code="StateLost"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A session's state is gone, and stays so until its client resets or sets it.
