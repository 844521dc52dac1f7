# Two front ends, one router, one prefill worker, two decode workers and a store. See docs/clusters.md.
apiVersion: v1
kind: Service
metadata:
  name: disagg
spec:
  selector: {app: disagg, role: frontend}
  ports:
    - {name: http, port: 8000}
---
# The router is not ready until a worker has joined, so its peers need a way to it that does not wait.
apiVersion: v1
kind: Service
metadata:
  name: disagg-control
spec:
  publishNotReadyAddresses: true
  selector: {app: disagg, role: router}
  ports:
    - {name: control, port: 7100}
    - {name: http, port: 8000}
---
# The workers' downloads and compiled kernels, so that a restart needs neither again.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: disagg-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disagg-frontend
spec:
  replicas: 2
  selector:
    matchLabels: {app: disagg, role: frontend}
  template:
    metadata:
      labels: {app: disagg, role: frontend}
    spec:
      # After SIGTERM it accepts connections for 10 s more, and then gives its requests --shutdown-timeout, 60 s.
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      containers:
        - name: frontend
          image: disagg
          args: [frontend, Qwen/Qwen3.5-0.8B, --host, 0.0.0.0, --port, "8000", --router, "disagg-control:7100",
                 --mm-processor-cache-gb, "1"]
          resources:
            requests: {cpu: 1, memory: 4Gi} # with room for decoded images
          envFrom:
            - secretRef: {name: disagg}
          # It stays ready for as long as requests wait for the next router: --worker-wait, 60 s.
          readinessProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 2
            failureThreshold: 30
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disagg-router
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: disagg, role: router}
  template:
    metadata:
      labels: {app: disagg, role: router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      containers:
        - name: router
          image: disagg
          args: [router, Qwen/Qwen3.5-0.8B, --host, 0.0.0.0, --port, "8000", --control, "0.0.0.0:7100",
                 --advertise, $(POD_IP), --mm-processor-cache-gb, "0"]
          resources:
            requests: {cpu: 1, memory: 1Gi}
          envFrom:
            - secretRef: {name: disagg}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          startupProbe:
            httpGet: {path: /metrics, port: 8000}
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /metrics, port: 8000}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 2
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disagg-prefill
spec:
  replicas: 1
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}} # which needs no spare GPU
  selector:
    matchLabels: {app: disagg, role: prefill}
  template:
    metadata:
      labels: {app: disagg, role: prefill}
    spec:
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      securityContext: {fsGroup: 1000}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: disagg-models}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}} # NCCL needs more than the default 64 MiB
      containers:
        - name: worker
          image: disagg
          args: [prefill, Qwen/Qwen3.5-0.8B, --router, "disagg-control:7100", --id, $(POD), --host, $(POD_IP)]
          envFrom:
            - secretRef: {name: disagg}
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          resources:
            requests: {cpu: 4, memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /home/disagg/.cache}
            - {name: shm, mountPath: /dev/shm}
          readinessProbe:
            exec:
              command: [sh, -c, 'disagg status --url disagg-control:8000 --worker "$POD"']
            periodSeconds: 10
            timeoutSeconds: 10
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disagg-decode
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}} # which needs no spare GPU
  selector:
    matchLabels: {app: disagg, role: decode}
  template:
    metadata:
      labels: {app: disagg, role: decode}
    spec:
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      securityContext: {fsGroup: 1000}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: disagg-models}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}} # NCCL needs more than the default 64 MiB
      containers:
        - name: worker
          image: disagg
          args: [decode, Qwen/Qwen3.5-0.8B, --router, "disagg-control:7100", --id, $(POD), --host, $(POD_IP)]
          envFrom:
            - secretRef: {name: disagg}
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          resources:
            requests: {cpu: 4, memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /home/disagg/.cache}
            - {name: shm, mountPath: /dev/shm}
          readinessProbe:
            exec:
              command: [sh, -c, 'disagg status --url disagg-control:8000 --worker "$POD"']
            periodSeconds: 10
            timeoutSeconds: 10
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: disagg-prefixes
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disagg-store
spec:
  replicas: 1
  strategy: {type: Recreate} # a folder has one store at a time
  selector:
    matchLabels: {app: disagg, role: store}
  template:
    metadata:
      labels: {app: disagg, role: store}
    spec:
      terminationGracePeriodSeconds: 60
      enableServiceLinks: false
      securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch} # so its files stay private
      volumes:
        - {name: prefixes, persistentVolumeClaim: {claimName: disagg-prefixes}}
      containers:
        - name: store
          image: disagg
          args: [store, Qwen/Qwen3.5-0.8B, --router, "disagg-control:7100", --id, store-0, --host, $(POD_IP),
                 --store-memory, 8G, --store-dir, /prefixes/store, --store-disk, 180G]
          envFrom:
            - secretRef: {name: disagg}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          resources:
            requests: {cpu: 1, memory: 10Gi}
          volumeMounts:
            - {name: prefixes, mountPath: /prefixes}
