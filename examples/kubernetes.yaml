# A dispatcher, two workers and a trainer, which find each other through TF_CONFIG.
# Build an image with dsrun and your program, put its name in the three places below, and run:
#
#     kubectl create secret generic dsrun --from-literal=key="$(openssl rand -hex 32)"
#     kubectl apply -f examples/kubernetes.yaml
#
# The service runs until `kubectl delete -f examples/kubernetes.yaml`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: dsrun
data:
  cluster: >-
    {"dispatcher": ["dispatcher-0.dsrun:5050"],
    "data_worker": ["worker-0.dsrun:5050", "worker-1.dsrun:5050"]}
---
# Headless, so that each pod has a name and the servers see their callers' own addresses.
apiVersion: v1
kind: Service
metadata:
  name: dsrun
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: dsrun}
  ports:
    - {name: data, port: 5050}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dispatcher
spec:
  serviceName: dsrun
  replicas: 1
  selector:
    matchLabels: {app: dsrun, role: dispatcher}
  template:
    metadata:
      labels: {app: dsrun, role: dispatcher}
    spec:
      containers:
        - name: dispatcher
          image: example.com/my-training:1
          # The timeout allows for workers whose nodes have yet to pull the image.
          command: [dsrun, serve, --timeout, "600"]
          env:
            - name: DSRUN_KEY
              valueFrom: {secretKeyRef: {name: dsrun, key: key}}
            - name: CLUSTER
              valueFrom: {configMapKeyRef: {name: dsrun, key: cluster}}
            - name: TF_CONFIG
              value: '{"cluster": $(CLUSTER), "task": {"type": "dispatcher", "index": 0}}'
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worker
spec:
  serviceName: dsrun
  replicas: 2 # As many as the ConfigMap lists.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: dsrun, role: worker}
  template:
    metadata:
      labels: {app: dsrun, role: worker}
    spec:
      # On SIGTERM, a worker first lets the trainers read what it holds.
      terminationGracePeriodSeconds: 90
      containers:
        - name: worker
          image: example.com/my-training:1
          command: [dsrun, serve]
          env:
            - name: DSRUN_KEY
              valueFrom: {secretKeyRef: {name: dsrun, key: key}}
            - name: CLUSTER
              valueFrom: {configMapKeyRef: {name: dsrun, key: cluster}}
            - name: INDEX # This label needs Kubernetes 1.28.
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: TF_CONFIG
              value: '{"cluster": $(CLUSTER), "task": {"type": "data_worker", "index": $(INDEX)}}'
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: trainer
          image: example.com/my-training:1
          command: [python, examples/train_digits.py]
          env:
            - name: DSRUN_KEY
              valueFrom: {secretKeyRef: {name: dsrun, key: key}}
            - name: CLUSTER
              valueFrom: {configMapKeyRef: {name: dsrun, key: cluster}}
            - name: TF_CONFIG
              value: '{"cluster": $(CLUSTER), "task": {"type": "chief", "index": 0}}'
