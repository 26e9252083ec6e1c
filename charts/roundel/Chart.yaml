apiVersion: v2
name: roundel
description: An operator that runs distributed training jobs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
