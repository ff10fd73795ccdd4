# A dispatcher, as many workers as the trainer needs, and a trainer.
# Build an image with dsrun and your program, put its name in the three places below, and run:
#
#     kubectl create secret generic dsrun --from-literal=key="$(openssl rand -hex 32)"
#     kubectl apply -f examples/kubernetes.yaml
#
# The service runs until `kubectl delete -f examples/kubernetes.yaml`. TF_CONFIG is not used, and so
# is free for tf.distribute.
#
# Headless, so that the dispatcher sees its callers' own addresses.
apiVersion: v1
kind: Service
metadata:
  name: dsrun
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: dsrun, role: dispatcher}
  ports:
    - {name: data, port: 5050}
    - {name: metrics, port: 9400}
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
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      containers:
        - name: dispatcher
          image: example.com/my-training:1
          # The timeout allows for workers whose nodes have yet to pull the image. With a work
          # directory, trainers and workers wait for a dispatcher that is started again.
          command: [dsrun, --min-np, "2", --max-np, "32", serve, --timeout, "600", --work-dir, /work]
          # Put your Prometheus server's address in place of 192.0.2.1.
          args: [--metrics-port, "9400", --metrics-allow, 192.0.2.1]
          env:
            - {name: DSRUN_DISPATCHER, value: "dsrun:5050"}
            - {name: DSRUN_ROLE, value: dispatcher}
            - name: DSRUN_KEY
              valueFrom: {secretKeyRef: {name: dsrun, key: key}}
          volumeMounts:
            - {name: work, mountPath: /work}
      volumes:
        - {name: work, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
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
          command: [dsrun, serve, --timeout, "600"]
          resources:
            requests: {cpu: "1", memory: 2Gi}
          env:
            - {name: DSRUN_DISPATCHER, value: "dsrun:5050"}
            - {name: DSRUN_ROLE, value: worker}
            - name: DSRUN_KEY
              valueFrom: {secretKeyRef: {name: dsrun, key: key}}
---
# One pod for each worker that dsrun wants. It needs an adapter that offers Prometheus' metrics as
# external ones. Without that, it keeps minReplicas.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  minReplicas: 2
  maxReplicas: 32
  metrics:
    - type: External
      external:
        metric: {name: dsrun_wanted_workers}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 0} # dsrun has waited already.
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
            - {name: DSRUN_DISPATCHER, value: "dsrun:5050"}
            - name: DSRUN_KEY
              valueFrom: {secretKeyRef: {name: dsrun, key: key}}
