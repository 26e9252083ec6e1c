apiVersion: roundel.dev/v1alpha1
kind: DistributedJob
metadata:
  name: horovod
spec:
  workers: 2
  processesPerWorker: 2
  template:
    spec:
      containers:
        - name: trainer
          image: roundel-horovod:0.1.0
          command: [python, examples/horovod/train.py]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
