# A Job that fills the cluster's own nodes first, and runs the rest at a provider. The namespace's label does that, and the
# Job says nothing of where it runs.
apiVersion: v1
kind: Namespace
metadata:
  name: overflow-example
  labels:
    farnode.dev/overflow: enabled
  annotations:
    farnode.dev/overflow-after: 2s
    farnode.dev/overflow-limit: pods=10
---
apiVersion: batch/v1
kind: Job
metadata:
  name: overflow
  namespace: overflow-example
spec:
  completions: 3
  parallelism: 3
  # A pod that is evicted remotely, or handed back, does not count as a failure.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, 'echo "$POD ran on $NODE"; sleep 5']
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: "1"}
