apiVersion: apps/v1
kind: Deployment
metadata:
  name: graphreel
spec:
  minReadySeconds: 5
  strategy:
    rollingUpdate:
      # One at a time, and with no need for a spare GPU.
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      # The pause below, the drain, then time to save state. Sessions not saved by then are lost.
      terminationGracePeriodSeconds: 120
      # A link to our own Service would set GRAPHREEL_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: graphreel
      containers:
        - name: graphreel
          image: graphreel
          args: [serve, --device, cuda]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: GRAPHREEL_ADVERTISE, value: "http://$(POD_IP):8000"}
            - {name: GRAPHREEL_BLOB_DIR, value: /blobs}
            - {name: GRAPHREEL_TOKEN_FILE, value: /secrets/token}
            - name: GRAPHREEL_DATABASE
              valueFrom:
                secretKeyRef: {name: graphreel, key: database}
          resources:
            requests:
              cpu: "3"
              memory: 16Gi
            limits:
              # Above --pinned-limit, --max-in-flight and --compile-memory together (13 GiB), since
              # reaching it kills the whole container.
              memory: 16Gi
              nvidia.com/gpu: 1
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          # Slow to say no: a replaced worker is back in a moment, and requests wait for it.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: 5} # goes on serving until the Service has stopped sending
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: blobs, mountPath: /blobs}
            - {name: data, mountPath: /var/lib/graphreel}
            - {name: cache, mountPath: /var/cache/graphreel}
            - {name: tmp, mountPath: /tmp}
            - {name: token, mountPath: /secrets, readOnly: true}
      volumes:
        - name: blobs
          persistentVolumeClaim: {claimName: graphreel-blobs}
        # The state of open sessions. It outlasts a restart of the container, though not the pod.
        - name: data
          emptyDir: {}
        - name: cache
          emptyDir: {sizeLimit: 4Gi}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
        - name: token
          secret:
            secretName: graphreel
            items:
              - {key: token, path: token}
