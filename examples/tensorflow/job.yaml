apiVersion: roundel.dev/v1alpha1
kind: DistributedJob
metadata:
  name: tensorflow
spec:
  workers: 2
  gpuVisibility: PerRank # TensorFlow takes every GPU that it can see.
  template:
    spec:
      containers:
        - name: trainer
          image: roundel-horovod:0.1.0
          command: [python, examples/tensorflow/train.py]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
