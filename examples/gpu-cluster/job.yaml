# Four nodes with 8 GPUs and InfiniBand each: 32 ranks. The names of the RDMA resource, the adapters and the taint
# differ from site to site; an administrator can set them once for all jobs, in the chart's jobDefaults.
apiVersion: roundel.dev/v1alpha1
kind: DistributedJob
metadata:
  name: pretrain
spec:
  workers: 4 # processesPerWorker follows the GPU limit.
  checkpoint:
    claimName: checkpoints
    access: RankZeroOnly
  template:
    spec:
      terminationGracePeriodSeconds: 120
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: trainer
          image: roundel-runtime:0.1.0-cuda
          command: [python, train.py]
          env:
            - {name: NCCL_IB_HCA, value: mlx5}
            - {name: NCCL_DEBUG, value: INFO} # The log then says NET/IB, or NET/Socket if RDMA is not in use.
          resources:
            limits:
              cpu: 96
              memory: 900Gi
              nvidia.com/gpu: 8
              rdma/rdma_shared_device_a: 1
          securityContext:
            capabilities:
              add: [IPC_LOCK] # RDMA pins memory. The `baseline` and `restricted` Pod Security levels forbid this.
