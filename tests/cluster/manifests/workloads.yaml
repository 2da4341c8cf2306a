# A client and a backend on every node.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: client}
spec:
  selector:
    matchLabels: {app: client}
  template:
    metadata:
      labels: {app: client}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: client
          image: localhost/workload:1
          ports:
            - {containerPort: 8080, hostPort: 9090}
            - {containerPort: 8080, hostPort: 9090, protocol: UDP}
          readinessProbe: {tcpSocket: {port: 8080}, timeoutSeconds: 30}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: web}
spec:
  selector:
    matchLabels: {app: web}
  updateStrategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: web}
    spec:
      # A deleted pod serves for this long, as one with a preStop sleep would.
      terminationGracePeriodSeconds: 30
      containers:
        - name: web
          image: localhost/workload:1
          readinessProbe: {tcpSocket: {port: 8080}, timeoutSeconds: 30}
