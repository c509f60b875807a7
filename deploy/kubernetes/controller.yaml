# One controller on SQLite. It has not run on a cluster; docs/operating.md says what was checked.
#   kubectl create secret generic tidewise --from-literal=token="$(openssl rand -hex 24)"
apiVersion: v1
kind: Service
metadata:
  name: tidewise-controller
spec:
  selector: { app.kubernetes.io/name: tidewise-controller }
  ports:
    - { name: http, port: 8700 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tidewise-controller
spec:
  serviceName: tidewise-controller
  replicas: 1 # agents ride out a restart
  selector:
    matchLabels: { app.kubernetes.io/name: tidewise-controller }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tidewise-controller }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: controller
          image: tidewise # as you pushed it
          args: [controller, --data, /data/controller, --host, 0.0.0.0]
          env:
            - name: TIDEWISE_TOKEN
              valueFrom:
                secretKeyRef: { name: tidewise, key: token }
          ports:
            - { name: http, containerPort: 8700 }
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
          livenessProbe: # not /healthz, where a standby answers 503
            tcpSocket: { port: http }
            initialDelaySeconds: 30
          resources: # for about 1,000 replicas
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - { name: scratch, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 5Gi }
